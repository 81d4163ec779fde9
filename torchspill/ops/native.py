"""Calls kernels that take plain pointers, and chooses between them and the PyTorch references."""

import ctypes
import functools
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill.errors import BuildError, TorchspillError
from torchspill.ops.builder import OpBuilder
from torchspill.ops.toolchain import REFERENCE, chosen_kernels

# These two are mirrored in csrc/cpu/runtime.h.
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_DONE, _OUT_OF_MEMORY = 0, 1

_only_warning = threading.Lock()


class Kernels:
    """A loaded library. It checks nothing, so it is reached only through the ops."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def _call(self, name: str, *arguments: Tensor | torch.dtype | int | float | None) -> None:
        """Tensors must be contiguous, and on the CPU."""
        status = getattr(self._library, name)(*map(_to_c, arguments))
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"{name} could not allocate its working memory. Pass fewer rows at a time.")
        if status != _DONE:
            raise TorchspillError(f"{name} could not start its threads. Try torch.set_num_threads(1).")


class KernelBuilder(OpBuilder):
    def _open(self, path: Path) -> Kernels:
        return Kernels(path)


def _to_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        # Sharding libraries free a tensor's storage and keep its shape.
        end = (argument.storage_offset() + argument.numel()) * argument.element_size()
        if argument.numel() and end > argument.untyped_storage().nbytes():
            raise TorchspillError(f"A tensor of shape {list(argument.shape)} has had its storage freed.")
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, torch.dtype):
        argument = _DTYPE_CODES[argument]
    return None if argument is None else ctypes.c_int64(argument)


def new_output(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def as_floats(tensor: Tensor) -> Tensor:
    """Kernels take scales, norm weights and biases in float32."""
    return tensor.float().contiguous()


@functools.cache
def library_of(builder: type[OpBuilder]) -> Any:
    """None where the reference is to be used."""
    if chosen_kernels() == REFERENCE:
        return None
    try:
        return builder().load()
    except BuildError as error:
        if _only_warning.acquire(blocking=False):
            warnings.warn(
                "torchspill is using its slower PyTorch references, and `torchspill doctor` shows for which ops. "
                + str(error).partition(" It said:")[0],
                stacklevel=2,
            )
        return None


def kernels_for(builder: type[KernelBuilder], tensor: Tensor) -> Kernels | None:
    """Other devices use the references, until they have kernels of their own."""
    return library_of(builder) if tensor.is_cpu else None
