"""Chooses the numbers for blocks of float32 values."""

import torch
from torch import Tensor

from torchspill.ops.quantized.codes import round_half_away
from torchspill.quant.blocks import Numbers, write_blocks
from torchspill.quant.formats import Format
from torchspill.quant.k_quants import fit_k_quant


def encode(values: Tensor, format: Format) -> Tensor:
    """From [blocks, values] to [blocks, bytes]."""
    if format.dtype is not None:
        return values.to(format.dtype).view(torch.uint8)
    return write_blocks(
        _fit_simple(values, format) if format.part is None else fit_k_quant(values, format), format
    )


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
