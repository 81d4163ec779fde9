"""Builds csrc/retry.cpp, with which a CUDA allocation that fails can be tried again."""

import ctypes
from pathlib import Path

from torchspill.ops.builder import OpBuilder

MakeRoom = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t)


class RetryBuilder(OpBuilder):
    NAME = "retry"
    SOURCES = ("retry.cpp",)
    VECTORIZED = False

    def _arguments(self, output: Path) -> list[str]:
        return [*super()._arguments(output), "-lc10"]

    def _open(self, path: Path) -> ctypes.CDLL:
        library = ctypes.CDLL(str(path))
        library.torchspill_retry_install.argtypes = [MakeRoom]
        library.torchspill_retry_install.restype = None
        return library
