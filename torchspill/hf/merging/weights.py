"""A weight with its adapters' changes, computed a few rows at a time.

Rows are counted through all but the last dimension, so a stack's matrices follow one another. A vector is a
column.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from torchspill.quant.packed import PackedTensor
from torchspill.quant.pieces import ordinary_copy, pieces

VALUES_AT_ONCE = 1 << 19
# The same product, taken in another order, differs by less than this share of the largest value.
_FLOAT_NOISE = 1e-6

#: From some rows of one matrix, its index in its stack and those rows' indices, to their new values.
Update: TypeAlias = Callable[[Tensor, int, slice], Tensor]


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def runs_of_rows(shape: tuple[int, ...], row_step: int = 1) -> Iterator[slice]:
    count, width = as_matrix(shape)
    for (rows,) in pieces((count, width), VALUES_AT_ONCE, row_step):
        yield slice(*rows.indices(count)[:2])  # type: ignore[union-attr]


def on_cpu(piece: Tensor) -> Tensor:
    """Floats have at least float32's precision."""
    dtype = torch.float32 if piece.is_floating_point() and piece.itemsize < 4 else piece.dtype
    return ordinary_copy(piece, dtype).cpu()


def read_rows(tensor: Tensor, rows: slice, updates: tuple[Update, ...] = ()) -> Tensor:
    tensor = tensor.detach()
    if tensor.dim() not in (2, 3):
        tensor = tensor.dequantize() if isinstance(tensor, PackedTensor) else tensor
        tensor = tensor.reshape(as_matrix(tensor.shape))
    height, read = tensor.shape[-2], []
    for index in range(rows.start // height, (rows.stop - 1) // height + 1):
        own = slice(max(rows.start - index * height, 0), min(rows.stop - index * height, height))
        matrix = tensor[index] if tensor.dim() == 3 else tensor
        values = _decoded(matrix, own) if isinstance(matrix, PackedTensor) else on_cpu(matrix[own])
        for update in updates:
            values = update(values, index, own)
        read.append(values)
    return read[0] if len(read) == 1 else torch.cat(read)


def _decoded(matrix: PackedTensor, rows: slice) -> Tensor:
    def stored(run: slice) -> Tensor:
        return on_cpu(matrix._decode((run,), torch.float32))

    if matrix._transposed:
        runs = runs_of_rows(matrix.shape[::-1], row_step=2)
        return torch.cat([stored(run)[:, rows].clone() for run in runs]).t().contiguous()
    lead = rows.start % 2  # Two rows may share their bytes.
    whole = slice(rows.start - lead, min(rows.stop + rows.stop % 2, len(matrix)))
    return stored(whole)[lead : lead + rows.stop - rows.start]


@dataclass(eq=False)
class MergedWeight:
    #: What the layer holds.
    base: Tensor
    #: What it held before the tuning. That is ``base``, unless PEFT trains a copy of the layer.
    original: Tensor
    updates: tuple[Update, ...] = ()
    shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.shape = tuple(self.base.shape)

    @property
    def is_tuned(self) -> bool:
        return bool(self.updates) or self.original is not self.base

    def rows(self, rows: slice) -> Tensor:
        return read_rows(self.base, rows, self.updates)

    def has_the_values_of(self, other: "MergedWeight") -> bool:
        if self.base is other.base and not self.updates and not other.updates:
            return True
        pairs = ((self.rows(rows), other.rows(rows)) for rows in runs_of_rows(self.shape))
        return self.shape == other.shape and all(
            (ours - theirs).abs().max() <= _FLOAT_NOISE * ours.abs().max() for ours, theirs in pairs
        )
