"""Compiles the CUDA kernels' own source for the CPU, against the headers in cuda_headers."""

import functools
import re
from pathlib import Path

import torch

from torchspill.ops.build_cache import CacheEntry, digest
from torchspill.ops.builder import SOURCE_FOLDER
from torchspill.ops.cuda_builder import CudaBuilder
from torchspill.ops.kernels import CudaKernels
from torchspill.ops.toolchain import find_compiler

from . import library
from .backing import Operands

_HEADERS = Path(__file__).with_name("cuda_headers")
_SOURCES = [SOURCE_FOLDER / source for source in CudaBuilder.SOURCES]
# A wide load from an address that is not aligned stops the process, as it would stop a GPU.
_FLAGS = (
    *("-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-ffp-contract=off"),
    *("-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
)


@functools.cache
def _writes(name):
    """For each parameter of an entry point, whether it is not const."""
    source = "".join(path.read_text() for path in _SOURCES)
    return ["const" not in each for each in re.search(rf"KERNEL {name}\((.*?)\)", source, re.S)[1].split(",")]


class PlayedKernels(CudaKernels):
    def _status_of(self, name, *arguments):
        operands = Operands()
        on_host = [
            operands.on_host(value, writes) if isinstance(value, torch.Tensor) else value
            for value, writes in zip(arguments, _writes(name), strict=True)
        ]
        operands.begin(name)
        library.list_kernel(name.encode())
        return super()._status_of(name, *on_host)


@functools.cache
def _load():
    def build(path):
        arguments = [*_FLAGS, "-I", _HEADERS, "-x", "c++", *_SOURCES, "-o", path]
        find_compiler().run(list(map(str, arguments)), path.parent)

    files = [*sorted(_HEADERS.iterdir()), *sorted(SOURCE_FOLDER.rglob("*.h")), *_SOURCES]
    recipe = digest([[path.read_bytes() for path in files], _FLAGS])
    return PlayedKernels(CacheEntry(f"played-kernels-{recipe}").find_or_build("any", build))


def install():
    CudaBuilder.load = lambda builder: _load()
