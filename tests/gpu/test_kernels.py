"""The CUDA kernels, against float64 and NumPy. On the stand-in, their source runs on the CPU."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from torchspill import ops
from torchspill.ops import cublas, native
from torchspill.quant import activations, blocks
from torchspill.quant.formats import FORMATS

from devices import DEVICE, IS_STAND_IN
from support import assert_same_bits
from support.blocks import BLOCKS, random_blocks, random_stack
from support.kernels import (
    FLOATS,
    Guards,
    assert_rounded,
    dense,
    llm_int8_input,
    packed,
    quantized_by_numpy,
    random_codes,
)

# Leading dimensions, K and N: each kernel for few rows, the tiles, and each kind of remainder.
SIZES = [((), 1, 2), ((1,), 2100, 22), ((3,), 197, 6), ((2, 4), 256, 10), ((9,), 131, 270), ((40,), 64, 16)]
EMPTY_SIZES = [((0,), 5, 4), ((2,), 0, 4), ((20,), 0, 4), ((2,), 5, 0), ((20,), 5, 0)]


@pytest.fixture(autouse=True)
def _kernels_run_between_guards(monkeypatch):
    guards = Guards()
    monkeypatch.setattr(native, "new_output", guards.new_output)
    monkeypatch.setattr(cublas, "_ELEMENTS_OF_A_TILE", 1 << 12)
    assert native.cuda_library_for(DEVICE) is not None
    yield
    guards.check()
    assert guards.buffers


def on_device(tensor):
    """Where that can be arranged, a read past its end kills the process."""
    if not (IS_STAND_IN and tensor.numel()):
        return tensor.to(DEVICE)
    import stand_in

    return stand_in.before_a_cliff(tensor)


def unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()]).to(DEVICE)[1:].view(tensor.shape).detach()


LAYOUTS = [on_device, unaligned]


def assert_product(actual, x, weight, bias=None):
    """cuBLAS takes the weight in the dtype of ``x``, and may round its partial sums to that too."""
    bias = torch.zeros(()) if bias is None else bias.double()
    exact, size = x.double() @ weight + bias, x.double().abs() @ weight.abs() + bias.abs()
    in_halves = actual.dtype != torch.float32
    assert_rounded(
        actual.detach().cpu(),
        exact,
        actual.dtype,
        size * (1 + in_halves * 2e6 * torch.finfo(actual.dtype).eps),
    )


def check_linear(linear, x, weight, layout, effective=None):
    bias, grad = torch.randn(len(weight)).to(x.dtype), torch.randn(*x.shape[:-1], len(weight)).to(x.dtype)
    inputs = layout(x).requires_grad_(), layout(bias).requires_grad_()
    out = linear(*inputs)
    assert_product(out, x if effective is None else effective, weight.t(), bias)
    out.backward(layout(grad))
    assert_product(inputs[0].grad, grad, weight)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(dtype):
    shapes = [(1,), (3, 7), (2, 5, 33), (37, 136), (2, 9001), (0, 8), (4, 0)]
    for shape, layout in itertools.product(shapes, LAYOUTS):
        values = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype)
        x, weight = (layout(value).requires_grad_() for value in values)
        exact_x, exact_weight = (value.double().requires_grad_() for value in values)
        grad, scale = torch.randn(shape).to(dtype), torch.rsqrt(exact_x.pow(2).mean(-1, keepdim=True) + 1e-3)
        (out := ops.rms_norm(x, weight, 1e-3)).backward(layout(grad))
        (exact := exact_x * scale * exact_weight).backward(grad.double())
        assert_rounded(out.cpu(), exact, dtype)
        weighted, normalized = (grad * exact_weight).abs(), (exact_x * scale).abs()
        size = (weighted + normalized * (weighted * normalized).mean(-1, keepdim=True)) * scale
        assert_rounded(x.grad.cpu(), exact_x.grad, dtype, size)
        size = (grad.abs() * normalized).sum_to_size(weight.shape)
        assert_rounded(weight.grad.cpu(), exact_weight.grad, dtype, size)


def test_rms_norm_agrees_with_the_float32_formula():
    x, weight = torch.randn(1, 300, 4096), torch.randn(4096)
    expected = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight
    torch.testing.assert_close(
        ops.rms_norm(x.to(DEVICE), weight.to(DEVICE)).cpu(), expected, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_per_channel_scale(dtype):
    for shape, layout in itertools.product([(5,), (2, 3, 67), (90, 136), (0, 3)], LAYOUTS):
        x, scales = torch.randn(shape).to(dtype), torch.randn(shape[-1])
        expected = (x.double() * scales.double()).float().to(dtype)
        assert_same_bits(ops.apply_per_channel_scale(layout(x), layout(scales)), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_and_dequantize(dtype):
    kinds = [("weight_only_int8", 127, False), ("weight_only_int4", 7, False), ("weight_only_int4", 7, True)]
    layouts = itertools.cycle(LAYOUTS)
    for shape, (algo, limit, pack), group in itertools.product(
        [(1, 2), (64, 32), (300, 70)], kinds, (-1, 64, 128)
    ):
        weight, layout = torch.randn(shape).to(dtype), next(layouts)
        weight[:, 0] = 0
        codes, scales = quantized_by_numpy(weight, limit, group)
        expected = [packed(codes) if pack else codes, scales[0] if group == -1 else scales]
        assert_same_bits(
            ops.weight_quantize(layout(weight.t()).t(), algo, group_size=group, pack=pack), expected
        )
        restored = ops.weight_dequantize(*map(layout, expected), algo, dtype, group)
        assert_same_bits(restored, dense(codes, scales, group).t().float().to(dtype))


def test_halves_round_away_from_zero_and_nan_stays():
    weight = torch.tensor([[7, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997], [1] * 6 + [torch.nan]]).t()
    codes, scales = ops.weight_quantize(weight.to(DEVICE), "weight_only_int4")
    assert codes[0].tolist() == [7, 1, -1, 2, 3, -3, 0] and scales[0] == 1 and scales[1].isnan()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "pack"), [("int8", False), ("int4", False), ("int4", True)])
def test_weight_only_linear(name, pack, dtype):
    layouts = itertools.cycle(LAYOUTS)
    for (leading, columns, channels), group in itertools.product(SIZES + EMPTY_SIZES, (-1, 64, 128)):
        (codes, scales), layout = random_codes(channels, columns, int(name[3:]), group), next(layouts)
        stored, steps = layout(packed(codes) if pack else codes), layout(scales)

        def linear(x, bias, stored=stored, steps=steps, group=group):
            return ops.weight_only_linear(x, stored, bias, steps, name, group_size=group)

        check_linear(linear, torch.randn(*leading, columns).to(dtype), dense(codes, scales, group), layout)


@pytest.mark.parametrize("dtype", FLOATS)
def test_llm_int8_linear(dtype):
    layouts = itertools.cycle(LAYOUTS)
    for (leading, columns, channels), threshold in itertools.product(SIZES + EMPTY_SIZES, (6.0, 2.5, 0.0)):
        (codes, scales), layout = random_codes(channels, columns, 8), next(layouts)
        x, stored, steps = torch.randn(*leading, columns).to(dtype), layout(codes), layout(scales)

        def linear(x, bias, stored=stored, steps=steps, threshold=threshold):
            return ops.llm_int8_linear(x, stored, bias, steps, threshold)

        check_linear(linear, x, dense(codes, scales, -1), layout, llm_int8_input(x, threshold))


@pytest.mark.parametrize("name", BLOCKS)
def test_ggml(name):
    cases = zip([(1, 7, 9), (5, 6, 1), (12, 130, 1)], FLOATS, itertools.cycle(LAYOUTS), strict=False)
    for (rows, channels, count), dtype, layout in cases:
        host = random_blocks(name, channels, count * 256 // FORMATS[name].block)
        # The PyTorch decoder, which the CPU's tests hold to the gguf package.
        exact = blocks.decode(host.qdata.view(-1, FORMATS[name].nbytes), FORMATS[name]).view(host.shape)
        weight = type(host)(layout(host.qdata), name)
        torch.testing.assert_close(weight.dequantize().cpu(), exact, rtol=1e-6, atol=1e-7)

        def linear(x, bias, weight=weight):
            return torch.nn.functional.linear(x, weight, bias)

        check_linear(linear, torch.randn(rows, host.shape[1]).to(dtype), exact.double(), layout)


def check_stack(name, dtype, counts, channels, columns, layout, check):
    host = random_stack(name, len(counts), channels, columns // FORMATS[name].block)
    exact = blocks.decode(host.qdata.view(-1, FORMATS[name].nbytes), FORMATS[name]).view(host.shape).double()
    stack, ends = type(host)(layout(host.qdata), name), torch.tensor(counts).cumsum(0).int().to(DEVICE)
    x, grad = (torch.randn(sum(counts) + 1, size).to(dtype) for size in (columns, channels))
    leaf = layout(x).requires_grad_()
    (out := torch.nn.functional.grouped_mm(leaf, stack.mT, offs=ends)).backward(layout(grad))
    for actual, rows, matrices in ((out, x, exact.mT), (leaf.grad, grad, exact)):
        assert not actual[-1].any()
        for each in zip(actual[:-1].split(counts), rows[:-1].split(counts), matrices, strict=True):
            check(*each)


@pytest.mark.parametrize(("name", "dtype"), [*zip(BLOCKS, itertools.cycle(FLOATS), strict=False)])
def test_ggml_stacks_with_few_rows_round_only_their_results(name, dtype):
    def check(actual, x, weight):
        assert_rounded(actual.cpu(), x.double() @ weight, dtype, x.double().abs() @ weight.abs())

    check_stack(name, dtype, [0, 2, 0, 0, 1, 6, 1, 0], 11, 512 + FORMATS[name].block, on_device, check)
    if name in ("Q4_K", "MXFP4"):
        for counts in ([0, 1, 0], [0, 0], [3, 4]):
            check_stack(name, dtype, counts, 3, 256, unaligned, check)


@pytest.mark.parametrize(("name", "dtype"), [*zip(["Q4_0", "Q4_K", "Q6_K"], FLOATS, strict=True)])
def test_ggml_stacks_with_many_rows(name, dtype):
    """Each of the kernels for one matrix, at experts whose bytes are not aligned."""
    check_stack(name, dtype, [2, 0, 100, 1], 7, 256, on_device, assert_product)


def test_int8_activations_round_as_on_the_cpu():
    host, x, results = random_blocks("Q4_K", 40, 1), torch.randn(3, 256), []
    for device in (DEVICE, "cpu"):
        leaf = x.to(device, copy=True).requires_grad_()
        moved = host.to(device)
        with activations("int8"):
            out = checkpoint(lambda x, weight=moved: weight.matmul_t(x).tanh(), leaf, use_reentrant=False)
        out.sum().backward()
        results.append([out.cpu(), leaf.grad.cpu()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_fused_product_rounds_only_its_result(dtype):
    x, (codes, scales) = torch.randn(3, 700).to(dtype), random_codes(9, 700, 8, 64)
    out = ops.weight_only_linear(x.to(DEVICE), codes.to(DEVICE), None, scales.to(DEVICE), group_size=64)
    weight = dense(codes, scales, 64).t()
    assert_rounded(out.cpu(), x.double() @ weight, dtype, x.double().abs() @ weight.abs())
