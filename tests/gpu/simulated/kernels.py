"""Compiles the CUDA kernels' own source for the CPU, against the headers in cuda_headers."""

import functools

import torch

from torchspill.ops.builder import SOURCE_FOLDER
from torchspill.ops.cuda_builder import CudaBuilder
from torchspill.ops.kernels import CudaKernels

from . import streams
from .memory import HERE, built
from .ops import extent


class PlayedKernels(CudaKernels):
    def _status_of(self, name, *arguments):
        streams.current().launch(name, [extent(a, False) for a in arguments if isinstance(a, torch.Tensor)])
        return super()._status_of(name, *arguments)


@functools.cache
def load():
    headers = HERE / "cuda_headers"
    files = [*sorted(headers.iterdir()), *sorted(SOURCE_FOLDER.rglob("*.h"))]
    sources = [SOURCE_FOLDER / source for source in CudaBuilder.SOURCES]
    # A wide load from an address that is not aligned stops the process, as it would stop a GPU.
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", *checks, "-I", headers, "-x", "c++"]
    return PlayedKernels(built("played-kernels", [*files, *sources], [*flags, *sources]))
