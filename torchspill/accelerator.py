"""The machine's accelerator or, without one, its CPU: a thin layer over ``torch.accelerator``."""

import resource

import torch
from torch import Tensor

from torchspill import _gpu, _libc
from torchspill._host_memory import available_host_bytes, total_host_bytes


class Accelerator:
    """``index`` is a device's index; None is the current one. Sizes are in bytes."""

    def __init__(self) -> None:
        device = torch.accelerator.current_accelerator(check_available=True)
        self._type = "cpu" if device is None else device.type
        self._is_cpu = device is None

    def device_name(self, index: int | None = None) -> str:
        return self._type if index is None or self._is_cpu else f"{self._type}:{index}"

    def device_count(self) -> int:
        return 1 if self._is_cpu else torch.accelerator.device_count()

    def communication_backend_name(self) -> str:
        return {"cuda": "nccl", "xpu": "xccl"}.get(self._type, "gloo")

    def synchronize(self, index: int | None = None) -> None:
        if not self._is_cpu:
            torch.accelerator.synchronize(index)

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_cpu else tensor.pin_memory()

    def total_memory(self, index: int | None = None) -> int:
        return total_host_bytes() if self._is_cpu else torch.accelerator.get_memory_info(index)[1]

    def available_memory(self, index: int | None = None) -> int:
        """On the CPU, what the machine or the container has free."""
        return available_host_bytes() if self._is_cpu else torch.accelerator.get_memory_info(index)[0]

    def memory_allocated(self, index: int | None = None) -> int:
        """On the CPU, this process's RSS."""
        return sum(_libc.resident_bytes()) if self._is_cpu else torch.accelerator.memory_allocated(index)

    def max_memory_allocated(self, index: int | None = None) -> int:
        if self._is_cpu:
            return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, self.memory_allocated())
        return torch.accelerator.max_memory_allocated(index)


def get_accelerator() -> Accelerator:
    return Accelerator()


def get_arch_info() -> int:
    """The current CUDA device's compute capability, as 10 x major + minor. 0 without CUDA."""
    return _gpu.architecture() if _gpu.is_available() else 0
