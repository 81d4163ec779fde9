"""Measures a spill file's disk."""

import os
import time
from typing import NamedTuple

from torchspill._sizes import MIB
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.spill_file import SpillFile

_TRANSFER_BYTES = 16 * MIB


class Speed(NamedTuple):
    """Bytes a second, over ``nbytes``."""

    reads: float
    writes: float
    nbytes: int


def measure_speed(file: SpillFile, most_bytes: int, seconds: float) -> Speed:
    """Fills the file for up to ``seconds``, and then times writing that again, and reading it back.

    Training rewrites the same extents, and a first write can be many times slower.
    """
    buffer = HostTier(_TRANSFER_BYTES).reserve(_TRANSFER_BYTES).buffer(0, _TRANSFER_BYTES)
    buffer[:] = os.urandom(MIB) * (_TRANSFER_BYTES // MIB)  # Some file systems compress.
    start, nbytes = time.perf_counter(), 0
    while not nbytes or (nbytes + _TRANSFER_BYTES <= most_bytes and time.perf_counter() < start + seconds):
        file.grow(nbytes + _TRANSFER_BYTES)
        file.write(nbytes, buffer)
        nbytes += _TRANSFER_BYTES
    file.drop_cache()
    start = time.perf_counter()
    for offset in range(0, nbytes, _TRANSFER_BYTES):
        file.write(offset, buffer)
    file.drop_cache()
    written = time.perf_counter()
    for offset in range(0, nbytes, _TRANSFER_BYTES):
        file.read(offset, buffer)
    return Speed(nbytes / (time.perf_counter() - written), nbytes / (written - start), nbytes)
