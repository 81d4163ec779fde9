"""A packed stack of experts, as a tensor."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  It defines an op.
from torch import nn
from torch.nn import functional

from torchspill import TorchspillError
from torchspill.quant import QTensor, load_safetensors, quantize, save_safetensors

from support import assert_same_bits
from support.ggml import decoded
from support.mixtures import no_dense

SHAPE = (5, 96, 64)
IDS, ENDS = torch.tensor([3, 0, -1, 3, 1, 0]), torch.tensor([2, 2, 3, 6, 6], dtype=torch.int32)


def grouped(x, w):
    """torch's own takes no float64."""
    if type(w) is torch.Tensor and w.dtype is torch.float64:
        return torch.cat([run @ each for run, each in zip(x.tensor_split(ENDS[:-1].long()), w, strict=True)])
    return functional.grouped_mm(x, w, offs=ENDS)


# x is [6, 96].
PRODUCTS = {
    "linear": lambda x, w: functional.linear(x[:, :64], w[IDS[0]], x[0]) + functional.linear(x[0, :64], w[1]),
    "matrix": lambda x, w: x @ w[-1] + torch.mm(x, w[2]) + (w[0].t() @ x.t()).t(),
    "unbound": lambda x, w: sum(x @ each for each in w),
    "grouped": grouped,
    "grouped-transposed": lambda x, w: grouped(x[:, :64], w.transpose(-2, -1)),
    "fallback": lambda x, w: torch.ops.transformers.grouped_mm_fallback(x[:, :64], w.mT, offs=ENDS),
    "selected": lambda x, w: torch.bmm(x[:, None], w[IDS]),
    "selected-left": lambda x, w: torch.bmm(w[IDS], x[:, :64, None]),
    "selected-twice": lambda x, w: x[:2, None, :64] @ w.index_select(0, IDS.abs()).permute(0, 2, 1)[IDS[:2]],
    "selected-by-token": lambda x, w: x[:3, None, None] @ w[IDS.view(3, 2)],
    "selected-none": lambda x, w: torch.bmm(x[:0, None], w[IDS[:0]]),
    "masked": lambda x, w: x[:3, None] @ w[ENDS > 2],
    "whole": lambda x, w: torch.bmm(x.expand(5, -1, -1), w),
    "whole-with-bias": lambda x, w: torch.baddbmm(x[0], x[:5, None, :64], w.transpose(1, 2), alpha=0.5),
    "broadcast": lambda x, w: x @ w[1:4] + (x[0] @ w[1:4])[:, None] + (w[1:4].mT @ x[1])[:, None],
}
UPDATES = {
    "frozen": lambda w, lhs, rhs: w,
    "factors": lambda w, lhs, rhs: torch.baddbmm(w, lhs, rhs, alpha=0.3),
    "twice": lambda w, lhs, rhs: w.baddbmm(lhs, rhs).mT.baddbmm(rhs.mT, lhs.mT, alpha=-2).mT,
    "after-detach": lambda w, lhs, rhs: w.baddbmm(lhs, rhs).detach().baddbmm(lhs, rhs, alpha=2),
    "sum": lambda w, lhs, rhs: w + lhs @ rhs,
}


@pytest.fixture(scope="module")
def stack():
    return quantize(torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)), "q5_0")


def with_gradients(program, weight):
    torch.manual_seed(1)
    leaves = [
        torch.randn(shape).to(weight.dtype).requires_grad_() for shape in ((6, 96), (5, 96, 3), (5, 3, 64))
    ]
    out = program(leaves[0], weight, *leaves[1:])
    grad = torch.randn(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]


def assert_as_dense(program, stack, watch=()):
    expected = with_gradients(program, decoded(stack).double())
    with no_dense(*watch) if watch else torch.enable_grad():
        actual = with_gradients(program, stack)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_products_and_gradients_come_from_the_blocks(stack, product, update):
    def program(x, *operands):
        return PRODUCTS[product](x, UPDATES[update](*operands))

    assert_as_dense(program, stack, [(6, 96, 64), *[SHAPE] * (update != "sum")])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, w: w.mT.mT)
    backward = staticmethod(lambda ctx, grad: -grad)


def hooked(w):
    w.register_hook(lambda grad: 3 * grad)
    return w


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: torch.einsum("ro,eoi->eri", x, w),
        lambda x, w: x @ (w * 2)[1] + w.sum(0)[:6] + w[IDS][:, 3],
        lambda x, w: x @ w.detach()[2],
        lambda x, w: x @ Reversed.apply(w)[1],
        lambda x, w: x @ hooked(w)[1],
        lambda x, w: x.double() @ w.double(),
    ],
)
def test_any_other_use_of_an_updated_stack_has_the_right_gradient(stack, use):
    assert_as_dense(lambda x, *operands: use(x, UPDATES["factors"](*operands)), stack)


def test_float64_expands_an_expert_at_a_time(stack):
    program = lambda x, *operands: grouped(x, UPDATES["factors"](*operands))  # noqa: E731
    with no_dense(SHAPE):
        actual = with_gradients(program, stack.double())
    torch.testing.assert_close(actual, with_gradients(program, decoded(stack).double()))


def test_autocast_and_inference_mode(stack):
    x, dense = torch.randn(6, 96), decoded(stack)
    for name, product in PRODUCTS.items():
        with torch.autocast("cpu"):
            actual, expected = product(x, stack), product(x, dense)
        assert actual.dtype == expected.dtype, name
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.5)
        with torch.inference_mode(), no_dense(SHAPE):
            actual = product(x, stack)
        assert_same_bits(actual, product(x, stack), name)


def test_a_selection_reads_as_its_values_and_is_never_stale(stack):
    stack, dense = copy.deepcopy(stack), stack.dequantize()
    chosen = stack[IDS]
    for read in (torch.clone, copy.deepcopy, lambda t: t.mT.contiguous(), lambda t: t[1:][2].view(-1) * 1):
        assert_same_bits(read(chosen), read(dense[IDS]))
    assert chosen.tolist() == dense[IDS].tolist() and torch.equal(stack[IDS, 2], dense[IDS, 2])
    with pytest.raises(IndexError):
        stack[torch.tensor([5])]
    with pytest.raises(TorchspillError, match="cannot be changed in place"):
        chosen.mul_(2)
    stack.copy_(-dense)
    with pytest.raises(TorchspillError, match="has changed since"):
        chosen + 1
    updated = stack + (delta := torch.ones(SHAPE, requires_grad=True) * 1)
    delta.zero_()
    with pytest.raises(TorchspillError, match="has changed since"):
        torch.ones(96) @ updated[0]


def test_a_sum_outside_training_is_an_ordinary_tensor(stack):
    lhs, rhs = nn.Parameter(torch.randn(5, 96, 3)), torch.randn(5, 3, 64)
    with torch.no_grad():
        assert_same_bits(torch.baddbmm(stack, lhs, rhs).mul_(2), torch.baddbmm(decoded(stack), lhs, rhs) * 2)


def test_stacks_are_saved_packed(stack, tmp_path):
    tensors = {"stack": stack, "transposed": stack.bfloat16().mT}
    save_safetensors(tmp_path / "file", tensors)
    torch.save(tensors, file := io.BytesIO())
    for loaded in (load_safetensors(tmp_path / "file"), torch.load(io.BytesIO(file.getvalue()))):
        assert_same_bits(loaded["stack"].qdata, stack.qdata)
        assert_same_bits(loaded["transposed"].qdata, stack.qdata)
        assert torch.equal(loaded["transposed"], decoded(stack).bfloat16().mT)


@pytest.mark.parametrize("product", ["grouped-transposed", "fallback", "selected-left", "whole"])
def test_compiled_in_one_graph(stack, product):
    def program(x, w, *_):
        return PRODUCTS[product](x, w).sin()

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert_same_bits(with_gradients(compiled, stack), with_gradients(program, stack))


def test_compiled_with_an_update_and_with_other_shapes(stack):
    def program(x, *operands):
        return x[:, : operands[0].shape[1]] @ UPDATES["factors"](*operands)[1]

    torch.compiler.reset()
    compiled = torch.compile(program, backend="aot_eager")
    for weight in (stack, quantize(torch.randn(5, 32, 96), "q5_0")):
        shapes = (6, 96), (5, weight.shape[1], 3), (5, 3, weight.shape[2])
        x, *factors = (torch.randn(shape, requires_grad=True) for shape in shapes)
        with mock.patch.object(QTensor, "dequantize", side_effect=AssertionError):
            outputs = [run(x, weight, *factors) for run in (compiled, program)]
        assert_same_bits(*([out, *torch.autograd.grad(out.sum(), factors)] for out in outputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_does_not_keep_the_choice_of_experts(stack):
    x = torch.randn(6, 1, 96)
    traced = torch.jit.trace(lambda w, ids: torch.bmm(x, w[ids]), (stack, IDS))
    torch.testing.assert_close(
        traced(stack, IDS.flip(0)), x @ decoded(stack)[IDS.flip(0)], rtol=1e-4, atol=1e-4
    )
