"""Chooses the numbers for blocks of float32 values."""

import torch
from torch import Tensor

from torchspill.ops.quantized.codes import round_half_away
from torchspill.quant.blocks import Numbers, write_blocks
from torchspill.quant.formats import Format
from torchspill.quant.search import fit_by_search


def encode(values: Tensor, format: Format) -> Tensor:
    """From [blocks, values] to [blocks, bytes]."""
    if format.dtype is not None:
        return values.to(format.dtype).view(torch.uint8)
    if "exponent" in format.fields:
        return write_blocks(_fit_power_of_two(values, format), format)
    fit = fit_by_search if format.part or format.levels else _fit_simple
    return write_blocks(fit(values, format), format)


def _fit_power_of_two(values: Tensor, format: Format) -> Numbers:
    """GGML's rule. The largest value takes the top level's power of two, and ties go to the lower code."""
    exponents = (values.abs().amax(1, keepdim=True).log2().floor() - 3).clamp(min=-128)
    d = exponents.double().exp2().float()
    return Numbers((d[..., None] * values.new_tensor(format.levels) - values[..., None]).abs_().argmin(2), d)


def _fit_simple(values: Tensor, format: Format) -> Numbers:
    """GGML's own rules, in its order of operations, so that the bytes are the same."""

    def step(extent: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        d = extent / extent.new_full((), levels)  # CUDA divides by a number by multiplying by its reciprocal.
        inverse = 1 / d
        return d, torch.where(inverse.isinf(), 0, inverse)

    top = (1 << format.bits) - 1
    if format.bits == 8:
        d, inverse = step(values.abs().amax(1, keepdim=True), 127)
        return Numbers(round_half_away(values * inverse, 127), d)
    if format.has_offset:
        lowest = values.amin(1, keepdim=True)
        d, inverse = step(values.amax(1, keepdim=True) - lowest, top)
        return Numbers(((values - lowest) * inverse + 0.5).trunc_().clamp_(0, top), d, lowest)
    d, inverse = step(values.gather(1, values.abs().argmax(1, keepdim=True)), -format.zero)
    return Numbers((values * inverse + (format.zero + 0.5)).trunc_().clamp_(0, top), d)
