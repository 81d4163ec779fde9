"""Each CUDA kernel beside torch's own ops, and as a share of the bandwidth of a copy.

Operands are far larger than the cache. A kernel's bytes are those that it must read and write once.
"""

import itertools
from functools import partial

import torch
from torch.nn import functional

from on_gpu.timing import seconds_of
from torchspill import ops
from torchspill.ops import native

from devices import DEVICE
from support.blocks import BLOCKS, random_blocks, random_stack

LEAST_SHARE = 0.8


def _random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _row_cases(rows, width):
    x, grad, weight = _random(rows, width), _random(rows, width), _random(width)

    def theirs(x, weight):
        return functional.rms_norm(x, (width,), weight, 1e-5)

    def backward_of(norm):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = norm(*leaves)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)

    yield "rms_norm", 2 * x.nbytes, lambda: ops.rms_norm(x, weight), lambda: theirs(x, weight)
    yield "rms_norm, backward", 3 * x.nbytes, backward_of(ops.rms_norm), backward_of(theirs)
    yield (
        "per-channel scale",
        2 * x.nbytes,
        lambda: ops.apply_per_channel_scale(x, weight),
        lambda: x * weight,
    )


def _scaled_cases(weight, kind, many):
    algo, row = f"weight_only_{kind}", many[:1]

    def quantize():
        return ops.weight_quantize(weight.t(), algo, None, 128, pack=kind == "int4")

    def quantize_in_torch():
        groups = weight.view(-1, 128)
        return (groups / (groups.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8)

    def linear(x):
        return lambda: ops.weight_only_linear(x, codes, None, scales, kind, None, 128)

    def dequantize():
        return ops.weight_dequantize(codes, scales, algo, weight.dtype, 128)

    (codes, scales), unpacked, steps = quantize(), quantize_in_torch(), weight.view(-1, 128)[:, :1].clone()
    stored = codes.nbytes + scales.nbytes
    yield f"{kind}, quantize", weight.nbytes + stored, quantize, quantize_in_torch
    yield f"{kind}, dequantize", weight.nbytes + stored, dequantize, lambda: unpacked * steps
    yield f"{kind}, 1 row", stored, linear(row), lambda: functional.linear(row, weight)
    yield f"{kind}, {len(many)} rows", None, linear(many), lambda: functional.linear(many, weight)


def _llm_int8_case(weight, many):
    (codes, scales), x = ops.weight_quantize(weight.t(), "llm.int8"), many.clone()
    x[:, ::200] *= 20  # Half a percent of outlier columns.
    ours, theirs = lambda: ops.llm_int8_linear(x, codes, None, scales), lambda: functional.linear(x, weight)
    return f"LLM.int8, {len(x)} rows", None, ours, theirs


def _ggml_cases(weight, name, row):
    one = random_blocks(name, 1, 1)
    part = random_blocks(name, 4, weight.shape[1] // one.shape[1])
    packed = type(part)(part.qdata.to(DEVICE).repeat(len(weight) // 4, 1), name)
    stored = packed.qdata.nbytes
    yield f"{name}, 1 row", stored, lambda: packed.matmul_t(row), lambda: functional.linear(row, weight)
    yield f"{name}, dequantize", stored + 4 * weight.numel(), packed.dequantize, weight.float


def _expert_cases(name, experts, channels, columns):
    one = random_stack(name, 1, channels, columns // random_blocks(name, 1, 1).shape[1])
    packed, dense = (
        type(one)(one.qdata.to(DEVICE).repeat(experts, 1, 1), name),
        _random(experts, channels, columns),
    )
    for rows, (way, turn) in itertools.product((4, 16, 64), {"forward": True, "gradient": False}.items()):
        x, ends = _random(experts, rows, columns if turn else channels), torch.arange(1, experts + 1) * rows
        ours = partial(
            functional.grouped_mm, x.flatten(0, 1), packed.mT if turn else packed, offs=ends.int().to(DEVICE)
        )
        yield f"{name} x {rows}, {way}", None, ours, partial(torch.bmm, x, dense.mT if turn else dense)


def _cases(tiny):
    yield from _row_cases(*((8, 256) if tiny else (65536, 4096)))
    weight = _random(*((8, 256) if tiny else (65536, 16384)))
    many = _random(16 if tiny else 2048, weight.shape[1])
    for kind in ("int8", "int4"):
        yield from _scaled_cases(weight, kind, many)
    yield _llm_int8_case(weight, many)
    for name in BLOCKS:
        yield from _ggml_cases(weight, name, many[:1])
    for name in ("Q4_K", "Q8_0"):
        yield from _expert_cases(name, *((2, 8, 256) if tiny else (128, 768, 2048)))


def run(tiny):
    """Prints the table, and yields whether each target was met."""
    if native.cuda_library_for(DEVICE) is None:
        print("The CUDA kernels could not be built or loaded.")
        yield False
        return
    calls, source = 1 if tiny else 10, _random(1 << (10 if tiny else 29))
    bandwidth = 2 * source.nbytes / seconds_of(source.clone, calls)
    print(f"\nKernels, from bfloat16. A copy moves {bandwidth / 1e9:,.0f} GB/s. torch's products are dense.")
    print(f"{'':<24}{'ms':>10}{'torch, ms':>12}{'ratio':>8}{'of a copy':>12}")
    for name, nbytes, *contenders in _cases(tiny):
        ours, theirs = (seconds_of(each, calls) for each in contenders)
        line = f"{name:<24}{ours * 1e3:>10.3f}{theirs * 1e3:>12.3f}{ours / theirs:>8.2f}"
        if nbytes is not None:  # The others are bound by arithmetic.
            share = nbytes / ours / bandwidth
            line += f"{share:>12.0%}  {'met' if share >= LEAST_SHARE else 'MISSED'}"
            yield share >= LEAST_SHARE
        print(line, flush=True)
