"""Builds the allocator in csrc/arena.cpp."""

import ctypes
from pathlib import Path

from torchspill.ops.builder import OpBuilder


class ArenaBuilder(OpBuilder):
    NAME = "arena"
    SOURCES = ("arena.cpp",)
    VECTORIZED = False

    def _arguments(self, output: Path) -> list[str]:
        return [*super()._arguments(output), "-lc10"]

    def _open(self, path: Path) -> ctypes.CDLL:
        library = ctypes.CDLL(str(path))
        library.torchspill_arena_install.restype = ctypes.c_bool
        library.torchspill_arena_trim.restype = library.torchspill_arena_keep.restype = None
        library.torchspill_arena_keep.argtypes = [ctypes.c_size_t]
        library.torchspill_arena_fall.restype = ctypes.c_size_t
        return library
