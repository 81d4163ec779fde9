"""A simulated GPU, "sim", on which the manager and the CUDA kernels run unchanged. See streams.py."""

import torch

from torchspill import _gpu
from torchspill.ops.cuda_builder import CudaBuilder

from . import kernels, memory, ops, runtime


def install():
    """For the rest of the process."""
    torch.utils.rename_privateuse1_backend("sim")
    memory.library.install()
    torch._register_device_module("sim", runtime)
    ops.install()
    _gpu.DEVICE_TYPE = "sim"
    CudaBuilder.load = lambda builder: kernels.load()
    # A GPU's elementwise kernels do not round by how the work is divided among threads.
    torch.set_num_threads(1)
