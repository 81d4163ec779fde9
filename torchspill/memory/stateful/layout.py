"""How a tensor lies in its storage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset = int(tensor.storage_offset())
        return cls(tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg())

    def over(self, storage: UntypedStorage) -> Tensor:
        """An ordinary tensor with this layout."""
        with private.without_dispatch(), private.without_torch_function():  # No tracer is to see this.
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            tensor.set_(storage, self.offset, self.shape, self.stride)  # type: ignore[call-overload]
        if self.conj:
            private.set_conj(tensor, True)
        if self.neg:
            private.set_neg(tensor, True)
        return tensor

    def byte_range(self) -> tuple[int, int]:
        """From the first byte of the storage that the tensor touches, to just past the last."""
        last = self.offset
        for size, stride in zip(self.shape, self.stride, strict=True):
            if size == 0:
                return 0, 0
            last += (size - 1) * stride
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def is_dense(self) -> bool:
        """Whether the elements fill their byte range exactly, in whatever order."""
        expected = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def flat(self, start: int, stop: int) -> "Layout":
        """Elements ``start`` to ``stop`` of a dense tensor, in memory order."""
        return Layout(self.dtype, (stop - start,), (1,), self.offset + start)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
