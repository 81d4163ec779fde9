"""How a tensor lies in its storage."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private

_SHAPES_KEPT = 1024


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset, conj, neg = int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
        return tuple.__new__(cls, (tensor.dtype, tensor.shape, tensor.stride(), offset, conj, neg))

    def over(self, storage: UntypedStorage) -> Tensor:
        """An ordinary tensor with this layout."""
        dtype, shape, stride, offset, conj, neg = self
        tensor = private.tensor_over(storage, dtype, offset, shape, stride)
        if conj:
            private.set_conj(tensor, True)
        if neg:
            private.set_neg(tensor, True)
        return tensor

    def byte_range(self) -> tuple[int, int]:
        """From the first byte of the storage that the tensor touches, to just past the last."""
        return _byte_range(self.dtype.itemsize, self.shape, self.stride, self.offset)

    def is_dense(self) -> bool:
        """Whether the elements fill their byte range exactly, in whatever order."""
        return _is_dense(self.shape, self.stride)

    def flat(self, start: int, stop: int) -> "Layout":
        """Elements ``start`` to ``stop`` of a dense tensor, in memory order."""
        return tuple.__new__(Layout, (self.dtype, (stop - start,), (1,), self.offset + start, False, False))


@functools.lru_cache(_SHAPES_KEPT)
def _byte_range(
    itemsize: int, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return offset * itemsize, (last + 1) * itemsize


@functools.lru_cache(_SHAPES_KEPT)
def _is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return True


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
