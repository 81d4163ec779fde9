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

from torchspill import _torch_private as private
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
        """Tensors must be contiguous, and on the CPU. A float is a double, and the rest are 64-bit words."""
        function, values = getattr(self._library, name), []
        if function.argtypes is None:
            function.argtypes = [
                ctypes.c_double if isinstance(a, float) else ctypes.c_int64 for a in arguments
            ]
        for argument in arguments:
            if not isinstance(argument, Tensor):
                values.append(_DTYPE_CODES[argument] if type(argument) is torch.dtype else argument or 0)
            elif not (nbytes := argument.nbytes) or (
                argument.untyped_storage().nbytes() >= argument.storage_offset() * argument.itemsize + nbytes
            ):
                values.append(argument.data_ptr())
            else:  # Sharding libraries free a tensor's storage and keep its shape.
                raise TorchspillError(
                    f"{name}: a tensor of shape {list(argument.shape)} has had its storage freed."
                )
        status = function(*values)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"{name} could not allocate its working memory. Pass fewer rows at a time.")
        if status != _DONE:
            raise TorchspillError(f"{name} could not start its threads. Try torch.set_num_threads(1).")


class KernelBuilder(OpBuilder):
    def _open(self, path: Path) -> Kernels:
        return Kernels(path)


def new_output(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device=private.CPU)  # Unpacked, sizes are parsed faster.


def as_floats(tensor: Tensor) -> Tensor:
    """Kernels take scales, norm weights and biases in float32."""
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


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
                "torchspill is using slower PyTorch references (`torchspill doctor` lists them). "
                + str(error).partition(" It said:")[0],
                stacklevel=2,
            )
        return None


def kernels_for(builder: type[KernelBuilder], tensor: Tensor) -> Kernels | None:
    """Other devices use the references, until they have kernels of their own."""
    return library_of(builder) if tensor.is_cpu else None
