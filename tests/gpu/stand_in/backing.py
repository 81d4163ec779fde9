"""Lets the CPU play a kernel, over the bytes behind device addresses."""

import ctypes
import mmap
import weakref
from array import array

import torch

from . import library
from .library import FIRST_ADDRESS, SPAN

CPU = torch.device("cpu")


class _WholeBacking(dict):
    """By dtype, one CPU tensor over all of the device's memory."""

    def __missing__(self, dtype):
        storage = torch._C._construct_storage_from_data_pointer(FIRST_ADDRESS + SPAN, CPU, SPAN)
        with torch.inference_mode(False):
            self[dtype] = torch.empty(0, dtype=dtype, device=CPU).set_(storage)
        return self[dtype]


_whole = _WholeBacking()


class Operands:
    """Those of one kernel."""

    def __init__(self):
        self._accesses = array("Q")  # As runtime/streams.h's Access.
        self._device_index = None

    def on_host(self, tensor, writes):
        """A CPU tensor over the same bytes. It must not be used before ``begin``."""
        shape, strides, address, size = tensor.shape, tensor.stride(), tensor.data_ptr(), tensor.itemsize
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=CPU)
        if not 0 <= address - FIRST_ADDRESS < SPAN:
            raise RuntimeError(f"A kernel was given a tensor of shape {list(shape)} with no device memory.")
        if tensor.is_contiguous():
            nbytes = tensor.nbytes
        else:
            nbytes = size * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))
        self._accesses.extend((address, address + nbytes, writes))
        self._device_index = tensor.get_device()
        alias = _whole[tensor.dtype].as_strided(shape, strides, (address - FIRST_ADDRESS) // size)
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias

    def begin(self, name):
        """Queues the kernel on the current stream, and finishes the copies that it waits for."""
        if self._accesses:
            stream = torch._C._cuda_getCurrentRawStream(self._device_index)
            address, length = self._accesses.buffer_info()
            if not library.begin_kernel(stream, name.encode(), address, length // 3):
                raise RuntimeError(f"{name} was given memory that is not allocated.")


def before_a_cliff(tensor):
    """A copy on the device, whose last byte is followed by a page that kills the process if it is read."""
    start, size = ctypes.c_void_p(), -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    if library.allocate(start, size):
        raise MemoryError
    device = torch.device("cuda", torch.cuda.current_device())
    address = start.value + size - tensor.nbytes
    storage = torch._C._construct_storage_from_data_pointer(address, device, tensor.nbytes)
    weakref.finalize(storage, library.free, start).atexit = False
    copy = torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, tensor.shape)
    return copy.copy_(tensor.detach())
