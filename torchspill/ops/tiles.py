"""For the PyTorch references: goes through a packed weight without ever holding all of it in floats."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_ELEMENTS_OF_A_TILE = 1 << 20


def tiles(channels: int, columns: int) -> Iterator[slice]:
    """Runs of channels, each from an even one."""
    step = 2 * max(min(_ELEMENTS_OF_A_TILE // max(columns, 1), channels // 4) // 2, 1)
    return (slice(start, min(start + step, channels)) for start in range(0, channels, step))


def multiply_by_tiles(
    x: Tensor, shape: Sequence[int], decode: Callable[[slice], Tensor], bias: Tensor | None, transpose: bool
) -> Tensor:
    """``x`` times an [N, K] weight or its transpose. ``decode`` gives one of the ``tiles``, in float32."""
    values = x.float() if transpose else x  # A wide gradient is converted a tile at a time.
    # Not a list of parts: between them, the heap could not reuse the tiles' memory.
    out = x.new_zeros((*x.shape[:-1], shape[not transpose]), dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        for tile in tiles(*shape):
            if transpose:
                out[..., tile] = values @ decode(tile).t()
            else:
                out += values[..., tile].float() @ decode(tile)
    return (out if bias is None else out + bias.float()).to(x.dtype).contiguous()
