"""The op that multiplies each expert's rows by its packed blocks."""

import ctypes
import itertools
import mmap

import pytest
import torch

import torchspill.quant  # noqa: F401  It defines the op.

from support import assert_same_bits
from support.blocks import BLOCKS, random_stack
from support.ggml import decoded
from support.kernels import FLOATS, LAYOUTS, assert_rounded

grouped = torch.ops.torchspill.ggml_grouped_matmul


def ends_of(counts):
    return torch.tensor(counts, dtype=torch.int32).cumsum(0, dtype=torch.int32)


def by_expert(x, matrices, counts):
    """In float64, with zeros for the rows that no expert has."""
    *runs, rest = x.double().split([*counts, len(x) - sum(counts)])
    products = [run @ matrix for run, matrix in zip(runs, matrices, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), matrices.shape[2])])


def test_products_and_gradients_agree_with_float64(path):
    variations = itertools.cycle(itertools.product(FLOATS, LAYOUTS, (0, 0, 3, 0, 1)))
    sizes = [([1, 0, 2, 3, 4, 5, 0], 67, 3), ([0, 7, 17, 70], 197, 1)]
    cases = list(itertools.product([*BLOCKS, "F16"], sizes))
    rare = [([6, 13, 130], 1, 19), ([0, 0], 5, 1), ([], 5, 1), ([2, 9], 0, 1), ([2, 9], 5, 0)]
    for name, (counts, channels, blocks) in cases + [("Q4_0", each) for each in rare]:
        dtype, layout, unrouted = next(variations)
        stack = random_stack(name, len(counts), channels, blocks)
        weight = decoded(stack).double()
        x, grad = (torch.randn(sum(counts) + unrouted, size).to(dtype) for size in weight.shape[:0:-1])
        leaf = layout(x).requires_grad_()
        out = grouped(leaf, layout(stack.qdata), layout(ends_of(counts)), name, False)
        out.backward(layout(grad))
        for actual, rows, matrices in ((out, x, weight.mT), (leaf.grad, grad, weight)):
            size = by_expert(rows.abs(), matrices.abs(), counts)
            assert_rounded(actual, by_expert(rows, matrices, counts), dtype, size)


@pytest.mark.parametrize("transpose", [False, True])
def test_bits_depend_on_neither_threads_nor_other_experts(path, threads, transpose):
    counts, qdata = [3, 0, 18, 70, 1, 9], random_stack("Q4_K", 6, 400, 2).qdata
    x, ends = torch.randn(sum(counts), 400 if transpose else 512), ends_of(counts)
    threads(3)
    whole = grouped(x, qdata, ends, "Q4_K", transpose)
    threads(3 if path == "reference" else 1)  # torch's own products depend on the threads.
    for first, last in ((0, 6), (0, 2), (2, 3), (3, 6)):
        rows = slice(sum(counts[:first]), sum(counts[:last]))
        part = grouped(x[rows], qdata[first:last], ends[first:last] - rows.start, "Q4_K", transpose)
        assert_same_bits(part, whole[rows])


@pytest.mark.parametrize("step", [1, 2])
def test_an_expert_with_no_rows_is_not_read(path, step):
    """Its pages kill the process if they are."""
    counts, stack = [0, 2, 0, 21, 0], random_stack("Q8_0", 5, mmap.PAGESIZE // 2, 1).qdata
    memory = mmap.mmap(-1, stack.nbytes * step)
    qdata = torch.frombuffer(memory, dtype=torch.uint8).view(5, -1, 34)[:, ::step].copy_(stack)
    for expert in (0, 2, 4):
        pages = ctypes.c_void_p(qdata[expert].data_ptr()), ctypes.c_size_t(qdata.stride(0))
        assert ctypes.CDLL(None).mprotect(*pages, 0) == 0
    for transpose, width in ((False, 32), (True, stack.shape[1])):
        x = torch.randn(sum(counts), width)
        assert_same_bits(*(grouped(x, each, ends_of(counts), "Q8_0", transpose) for each in (qdata, stack)))


def test_it_is_a_whole_torch_op():
    stack, counts = random_stack("Q5_1", 3, 64, 2), [2, 0, 5]
    x, weight = torch.randn(7, 64, requires_grad=True), decoded(stack).double()
    for transpose in (False, True):
        arguments = x, stack.qdata, ends_of(counts), "Q5_1", transpose
        assert set(torch.library.opcheck(grouped.default, arguments).values()) == {"SUCCESS"}
    assert grouped(x.to("meta"), stack.qdata.to("meta"), ends_of(counts).to("meta"), "Q5_1", True).is_meta

    def second_derivative(out):
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    torch.testing.assert_close(
        second_derivative(grouped(x, stack.qdata, ends_of(counts), "Q5_1", False)),
        second_derivative(by_expert(x, weight.mT, counts)),
    )


def test_bad_operands_are_refused():
    stack = random_stack("Q4_0", 2, 5, 1)
    x, qdata, ends = torch.randn(4, 32), stack.qdata, ends_of([1, 3])
    for operands, message in [
        *(((x, qdata, torch.tensor(bad).int()), "rising from 0") for bad in ([3, 2], [-1, 2], [1, 5])),
        ((x, qdata, ends.long()), "int32"),
        ((x, qdata, ends[1:]), r"offs \[2\]"),
        ((x[:, 1:], qdata, ends), r"\[rows, 32\]"),
        ((x, qdata[0], ends), "three dimensions"),
        ((x.double(), qdata, ends), "float32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            grouped(*operands, "Q4_0", False)
