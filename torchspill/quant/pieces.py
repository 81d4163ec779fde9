"""Goes through a tensor a piece at a time, so that a paged or mapped one is never in memory whole."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchspill.errors import OperandError, OperandTypeError

Index = tuple[int | slice, ...]


def pieces(shape: Sequence[int], most: int, row_step: int = 1) -> Iterator[Index]:
    """Indices that cover the shape in order, with whole rows, and about ``most`` elements each."""
    if not math.prod(shape):
        return
    if len(shape) <= 1:
        yield ()
    elif len(shape) > 2 and math.prod(shape[1:]) > most:
        yield from ((first, *rest) for first in range(shape[0]) for rest in pieces(shape[1:], most))
    else:
        step = max(most // math.prod(shape[1:]) // row_step, 1) * row_step
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def ordinary_copy(piece: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, and not paged."""
    return torch.empty(piece.shape, dtype=dtype or piece.dtype, device=piece.device).copy_(piece.detach())


def check_quantizable(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise OperandTypeError(f"Cannot quantize {name}: it must be a tensor, not {type(tensor).__name__}.")
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_nested:
        raise OperandTypeError(
            f"Cannot quantize {name}: it must be dense floats, not {tensor.layout} {tensor.dtype}."
        )
    if tensor.dim() == 0:
        raise OperandError(f"Cannot quantize {name}: it is a scalar, and must have at least one dimension.")


def finite_floats(piece: Tensor, name: str) -> Tensor:
    values = ordinary_copy(piece, torch.float32)
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise OperandError(f"Cannot quantize {name}: it has NaN or infinite values.")
    return values
