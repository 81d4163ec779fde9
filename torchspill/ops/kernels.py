"""Calls kernels that take plain pointers."""

import ctypes
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from torchspill import _gpu
from torchspill.errors import TorchspillError

Argument: TypeAlias = Tensor | torch.dtype | int | float | None

# These two are mirrored in csrc/cpu/runtime.h, and the first in csrc/cuda/runtime.h.
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_DONE, _OUT_OF_MEMORY = 0, 1


class Kernels:
    """A loaded library. It checks nothing, so it is reached only through the ops."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def _call(self, name: str, *arguments: Argument) -> None:
        status = self._status_of(name, *arguments)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"{name} could not allocate its working memory. Pass fewer rows at a time.")
        if status != _DONE:
            raise TorchspillError(f"{name} could not start its threads. Try torch.set_num_threads(1).")

    def _status_of(self, name: str, *arguments: Argument) -> int:
        """Tensors must be contiguous. A float is a double, and the rest are 64-bit words."""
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
        return function(*values)  # type: ignore[no-any-return]


class CudaKernels(Kernels):
    """A kernel runs on the current stream of its first argument's device."""

    def _call(self, name: str, *arguments: Argument) -> None:
        assert isinstance(arguments[0], Tensor)
        if error := self._launch(name, arguments[0].device, *arguments):
            raise TorchspillError(
                f"CUDA could not launch {name}: {error}. If no earlier kernel has failed, "
                "TORCHSPILL_KERNELS=reference runs it in PyTorch instead."
            )

    def _launch(self, name: str, device: torch.device, *arguments: Argument) -> str | None:
        """CUDA's error, if there is one."""
        with _gpu.on_device(device):
            status = self._status_of(name, *arguments, _gpu.current_stream(device).cuda_stream)
        if status == _DONE:
            return None
        self._library.explain_error.restype = ctypes.c_char_p
        return self._library.explain_error(status).decode()  # type: ignore[no-any-return]
