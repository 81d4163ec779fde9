"""A tensor's memory, seen as bytes."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import overload

import torch
from torch import Tensor

from torchspill.errors import OperandError
from torchspill.ops.builder import OpBuilder
from torchspill.ops.native import library_of
from torchspill.ops.operands import check_tensors

_registering = threading.Lock()


class Utils:
    """What ``UtilsBuilder().load()`` returns."""

    def cast_to_byte_tensor(self, tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        return _cast_each(torch.ops.torchspill_utils.cast_to_byte_tensor.default, tensors)


class UtilsBuilder(OpBuilder):
    NAME = "utils"
    SOURCES = ("byte_cast.cpp",)
    VECTORIZED = False

    def _open(self, path: Path) -> Utils:
        with _registering:
            # A second copy, from another cache folder, would abort the process as it registered the op again.
            if not hasattr(torch.ops.torchspill_utils, "cast_to_byte_tensor"):
                torch.ops.load_library(str(path))
        return Utils()


@overload
def cast_to_byte_tensor(tensors: Tensor) -> Tensor: ...
@overload
def cast_to_byte_tensor(tensors: Sequence[Tensor]) -> list[Tensor]: ...
def cast_to_byte_tensor(tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """A 1-D uint8 alias of a contiguous tensor, which keeps its storage alive. A list gives a list."""
    utils: Utils | None = None if torch.compiler.is_compiling() else library_of(UtilsBuilder)
    return _cast_each(_reference, tensors) if utils is None else utils.cast_to_byte_tensor(tensors)


def _reference(tensor: Tensor) -> Tensor:
    # A single element may have any stride, which view() would keep.
    flat = tensor.view(-1) if tensor.numel() > 1 else tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def _cast_each(cast: Callable[[Tensor], Tensor], tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    if isinstance(tensors, list | tuple):
        return [cast(_checked(tensor)) for tensor in tensors]
    return cast(_checked(tensors))


def _checked(tensor: object) -> Tensor:
    check_tensors("cast_to_byte_tensor", tensor=tensor)
    assert isinstance(tensor, Tensor)
    if not tensor.is_contiguous():
        raise OperandError(
            f"cast_to_byte_tensor: the tensor must be contiguous, not of shape {list(tensor.shape)} with "
            f"strides {list(tensor.stride())}. Call contiguous(), which copies it."
        )
    if tensor.is_quantized or (not torch.compiler.is_compiling() and (tensor.is_conj() or tensor.is_neg())):
        raise OperandError(
            "cast_to_byte_tensor: the tensor's bytes must be its values, but it is quantized, or lazily "
            "conjugated or negated. Call int_repr(), resolve_conj() or resolve_neg()."
        )
    return tensor.detach()
