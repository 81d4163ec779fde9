"""A stand-in for NVIDIA's libraries, under torch's real CUDA wheel: ``python tests/gpu/stand_in ARGS...``

The caching allocator, streams, autograd's device thread and the choice of kernels are torch's own. Before its
first kernel, a program calls ``compute_values()`` or ``keep_time()``.

| Where | Job |
|---|---|
| ``__main__.py``, ``prepare.py`` | The launcher, which fetches the wheel and builds the library |
| ``runtime/``, ``library.py`` | CUDA's and cuBLAS's calls. ``streams.h`` has the rules of order |
| ``values.py``, ``equivalents.py``, ``backing.py`` | Each op's numbers, from the CPU |
| ``kernels.py``, ``cuda_headers/`` | torchspill's own CUDA source, run on the CPU |
| ``host_ops.py`` | A model of the CPU's large ops, for timing runs |
"""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple

import torch

from . import host_ops, library, values
from .backing import before_a_cliff
from .library import card, now, registered_bytes, seed, used_bytes
from .values import NoValues

__all__ = [
    "Launch",
    "NoValues",
    "before_a_cliff",
    "capturing",
    "card",
    "changed_card",
    "compute_values",
    "counting",
    "keep_time",
    "leaving_out_waits",
    "listing_launches",
    "now",
    "registered_bytes",
    "seed",
    "take_faults",
    "used_bytes",
]


def compute_values():
    """For the rest of the process, ops give the CPU's numbers, copies finish late, and races are faults."""
    from . import kernels

    _choose(library.Mode.VALUES)
    values.install()
    kernels.install()
    torch.set_num_threads(1)  # A GPU's kernels do not round by how the work is divided among threads.


def keep_time(host_gb_per_s=None):
    """For the rest of the process, only ``now()`` moves: nothing is computed or copied, and item() gives 0.

    With ``host_gb_per_s``, the CPU's large ops are left out too, and take their bytes' time at that speed.
    """
    _choose(library.Mode.TIMING)
    if host_gb_per_s is not None:
        host_ops.install(host_gb_per_s)


def _choose(mode):
    library.set_mode(mode)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def take_faults():
    """The races, and the kernels without values, since the last call."""
    return set(library.take_faults().decode().splitlines())


@contextlib.contextmanager
def changed_card(**fields):
    """Sets fields of ``card`` for a while. torch reads ``devices`` only once, when it first uses CUDA."""
    before = {name: getattr(card, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(card, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(card, name, value)


@contextlib.contextmanager
def counting():
    """Gives an object that has, after the block, each of ``library.COUNTS`` for all threads' calls."""
    counted, before = SimpleNamespace(), list(library.counts)
    try:
        yield counted
    finally:
        for name, first, last in zip(library.COUNTS, before, library.counts, strict=True):
            setattr(counted, name, last - first)


class Launch(NamedTuple):
    name: str
    #: A kernel's grid and block. For cuBLAS: m, n, k, batches, two transposes and three strides.
    sizes: tuple[int, ...]
    #: Of cuBLAS's three matrices, up to 256 bytes.
    alignments: tuple[int, ...]


@contextlib.contextmanager
def listing_launches():
    """Gives a list that has, after the block, a ``Launch`` for each kernel and matrix product in it."""
    launches = []
    library.set_listing(True)
    try:
        yield launches
    finally:
        library.set_listing(False)
        for line in library.take_launches().decode().splitlines():
            name, *numbers = line.split("\t")
            launches.append(Launch(name, *(tuple(map(int, each.split())) for each in numbers)))


@contextlib.contextmanager
def capturing():
    """The current stream says that it is being captured into a graph."""
    stream = torch.cuda.current_stream().cuda_stream
    library.set_capturing(stream, True)
    try:
        yield
    finally:
        library.set_capturing(stream, False)


_filters = []  # Never freed, as another thread may still be calling one.


@contextlib.contextmanager
def leaving_out_waits(should_leave_out):
    """It is asked, on the caller's own stack, at each cudaStreamWaitEvent and cudaEventSynchronize."""
    _filters.append(library.WaitFilter(should_leave_out))
    library.filter_waits(_filters[-1])
    try:
        yield
    finally:
        library.filter_waits(library.WaitFilter())
