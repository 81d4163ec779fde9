"""Chooses between the native kernels and the PyTorch references."""

import functools
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _gpu
from torchspill import _torch as private
from torchspill.errors import BuildError
from torchspill.ops.builder import OpBuilder
from torchspill.ops.cuda_builder import CudaBuilder
from torchspill.ops.kernels import CudaKernels, Kernels
from torchspill.ops.toolchain import BEFORE_THE_LOG, REFERENCE, chosen_kernels

_only_warning = threading.Lock()


class KernelBuilder(OpBuilder):
    def _open(self, path: Path) -> Kernels:
        return Kernels(path)


def new_output(shape: Sequence[int], dtype: torch.dtype, device: torch.device = private.CPU) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device=device)  # Unpacked, sizes are parsed faster.


def as_floats(tensor: Tensor) -> Tensor:
    """Kernels take scales, norm weights and biases in float32."""
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


def kernels_for(builder: type[KernelBuilder], tensor: Tensor) -> Kernels | None:
    """None where the reference is to be used. ``builder`` is the CPU's."""
    return library_of(builder) if tensor.is_cpu else cuda_library_for(tensor.device)


@functools.cache
def library_of(builder: type[OpBuilder]) -> Any:
    if chosen_kernels() == REFERENCE:
        return None
    try:
        return instance.load() if (instance := builder())._is_used() else None
    except BuildError as error:
        _warn_of_references(error)
        return None


@functools.cache
def cuda_library_for(device: torch.device) -> CudaKernels | None:
    if not _gpu.is_gpu(device) or chosen_kernels() == REFERENCE:
        return None
    try:
        kernels: CudaKernels = CudaBuilder(f"sm_{_gpu.architecture(device)}").load()
        if failure := kernels._launch("check_device", device):
            raise BuildError(
                f"The CUDA kernels do not run on {device}: {failure}. Use an nvcc that suits the driver."
            )
    except BuildError as error:
        _warn_of_references(error)
        return None
    return kernels


def _warn_of_references(error: BuildError) -> None:
    if _only_warning.acquire(blocking=False):
        warnings.warn(
            "torchspill is using slower PyTorch references (`torchspill doctor` lists them). "
            + str(error).partition(BEFORE_THE_LOG)[0],
            stacklevel=3,
        )
