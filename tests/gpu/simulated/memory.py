"""Builds and loads backend.cpp, which has the device's allocator."""

import ctypes
from pathlib import Path

import torch

from torchspill.ops.build_cache import CacheEntry, digest
from torchspill.ops.toolchain import find_compiler

HERE = Path(__file__).parent


class Allocation(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("address", "nbytes", "stream")]


class State(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("capacity", "used", "peak", "turnover", "failures", "stream")
    ]


def built(name, sources, arguments):
    """A library, compiled again whenever one of ``sources`` changes."""
    recipe = digest([[path.read_bytes() for path in sources], arguments, torch.__version__])
    flags = ["-std=c++20", "-fPIC", "-shared", "-fvisibility=hidden", *map(str, arguments)]
    return CacheEntry(f"{name}-{recipe}").find_or_build(
        "any", lambda path: find_compiler().run([*flags, "-o", str(path)], path.parent)
    )


def _load():
    root, source = Path(torch.__file__).parent, HERE / "backend.cpp"
    arguments = [source, "-isystem", root / "include", "-L", root / "lib", "-ltorch_cpu", "-lc10"]
    loaded = ctypes.PyDLL(str(built("simulated-device", [source], arguments)))
    loaded.allocation_at.argtypes, loaded.allocation_at.restype = [ctypes.c_int64], ctypes.c_int64
    loaded.next_freed.restype = ctypes.c_bool
    loaded.shared_state.restype = ctypes.POINTER(State)
    return loaded


library = _load()
state = library.shared_state().contents
pinned = {}  # Sizes, by address.


def range_at(address):
    """The start of the device allocation or the pinned range that holds an address, or 0."""
    starts = (start for start, size in list(pinned.items()) if start <= address < start + size)
    return library.allocation_at(address) or next(starts, 0)


def just_freed():
    while library.next_freed(ctypes.byref(allocation := Allocation())):
        yield allocation
