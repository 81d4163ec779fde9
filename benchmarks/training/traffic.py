"""Disk traffic that no computation waits for, to show what the transfers alone cost a step."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchspill.memory.tiers.folder import default_folder
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.spill_file import SpillFile

TRANSFER_BYTES, FILE_BYTES = 16 << 20, 4 << 30


class Traffic:
    """As many bytes as a step of ``paged`` moves."""

    def __init__(self, paged):
        file = SpillFile(Path(paged.side.spill_dir or default_folder()))
        self._loads = {file.read: paged.mean("bytes_read"), file.write: paged.mean("bytes_written")}
        self._buffers = {move: _random_buffer() for move in self._loads}
        file.grow(FILE_BYTES)
        self._move(file.write, FILE_BYTES, seconds=0)

    @contextlib.contextmanager
    def spread_over(self, seconds):
        with ThreadPoolExecutor(2) as threads:
            moving = [threads.submit(self._move, *load, seconds) for load in self._loads.items()]
            yield
            ended = time.perf_counter()
        for each in moving:
            each.result()
        if (late := time.perf_counter() - ended) > seconds / 20:
            print(f"The traffic outlasted the step by {late:.1f} s, so its cost is understated.")

    def _move(self, move, nbytes, seconds):
        start = time.perf_counter()
        for done in range(0, int(nbytes), TRANSFER_BYTES):
            time.sleep(max(start + seconds * done / nbytes - time.perf_counter(), 0))
            move(done % FILE_BYTES, self._buffers[move])


def _random_buffer():
    buffer = HostTier(TRANSFER_BYTES).reserve(TRANSFER_BYTES).buffer(0, TRANSFER_BYTES)
    buffer[:] = os.urandom(TRANSFER_BYTES)
    return buffer
