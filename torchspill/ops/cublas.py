"""On a GPU, products with many rows go through cuBLAS, which torch calls."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill._sizes import round_up
from torchspill.ops import native
from torchspill.ops.operands import as_rows

#: With more rows than this, tensor cores win back the cost of dequantizing.
MOST_FUSED_ROWS = 8
_ELEMENTS_OF_A_TILE = 1 << 24
_WIDEST_LOAD = 16


def has_few_rows(x: Tensor) -> bool:
    return math.prod(x.shape[:-1]) <= MOST_FUSED_ROWS


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % _WIDEST_LOAD == 0


def aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if is_aligned(tensor) else tensor.clone()


def multiply_in_tiles(
    x: Tensor,
    shape: tuple[int, ...],
    decode: Callable[[int, Tensor], None],
    bias: Tensor | None,
    transpose: bool,
) -> Tensor:
    """``x`` times an [N, K] weight or its transpose. ``decode(first, tile)`` fills a tile from a channel on.

    The weight is rounded to the dtype of ``x``, and is never whole unless it is small.
    """
    channels, columns = shape
    rows = as_rows(x)
    step = round_up(max(_ELEMENTS_OF_A_TILE // max(columns, 1), 1), 128)
    out = native.new_output((*x.shape[:-1], channels if transpose else columns), x.dtype, x.device)
    flat = out.view(len(rows), out.shape[-1])
    scratch = native.new_output((min(step, channels), columns), x.dtype, x.device)
    total = None if transpose or 0 < channels <= step else torch.zeros_like(flat, dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        for first in range(0, channels, step):
            tile, part = scratch[: channels - first], slice(first, first + step)
            decode(first, tile)
            if transpose:
                torch.mm(rows, tile.t(), out=flat[:, part])
            elif total is None:
                torch.mm(rows, tile, out=flat)
            else:
                total += rows[:, part] @ tile
    if total is not None:
        flat.copy_(total)
    return out if bias is None else out.add_(bias)


def blank_int8_rows(rows: int, columns: int, device: torch.device) -> Tensor:
    """Padded as ``multiply_int8`` needs."""
    return torch.zeros(round_up(rows, 32), round_up(columns, _WIDEST_LOAD), dtype=torch.int8, device=device)


def multiply_int8(rows: Tensor, weight: Tensor) -> Tensor:
    """In int32, by the transpose of an [N, K] weight."""
    padding = (0, rows.shape[1] - weight.shape[1], 0, -len(weight) % _WIDEST_LOAD)
    padded = aligned(functional.pad(weight, padding) if any(padding) else weight)
    return private.int8_product(rows, padded.t())[:, : len(weight)]
