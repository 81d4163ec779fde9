"""A file of the user's that blocks are read from. It is never written."""

import contextlib
import errno
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from torchspill import _libc
from torchspill._libc import PAGE
from torchspill._sizes import MIB, round_up
from torchspill.errors import SpillError
from torchspill.memory.tiers.spill_file import drop_front, set_direct
from torchspill.memory.tiers.watching import Watch, watcher

STAGING_BYTES = 2 * MIB
_spare_stages: deque[mmap.mmap] = deque(maxlen=6)


@contextlib.contextmanager
def staging(nbytes: int) -> Iterator[int]:
    """The address of page-aligned memory, with two pages to spare."""
    is_usual = nbytes <= STAGING_BYTES
    try:
        stage = _spare_stages.pop() if is_usual else _new_stage(nbytes)
    except IndexError:
        stage = _new_stage(STAGING_BYTES)
    yield _libc.address_of(memoryview(stage))
    if is_usual:
        _spare_stages.append(stage)


def _new_stage(nbytes: int) -> mmap.mmap:
    stage = mmap.mmap(-1, nbytes + 2 * PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A page that a fork shares would be copied, and a direct read that had begun would fill the other.
    _libc.advise(_libc.address_of(memoryview(stage)), len(stage), _libc.MADV_WIPEONFORK)
    return stage


class SourceFile:
    """It is held open, so it outlives being deleted, or replaced by another of its name."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._direct = set_direct(self._fd, True)
        self._opened = os.fstat(self._fd)
        self._has_changed = False
        self._watch: Watch | None = None
        with contextlib.suppress(OSError):  # The user may have no more to spare.
            self._watch = watcher().watch(self._fd)
            self._writes = watcher().writes_to(self._watch)

    @property
    def is_watched(self) -> bool:
        return self._watch is not None

    @property
    def inode(self) -> int:
        return self._opened.st_ino

    def read(self, offset: int, nbytes: int, address: int) -> None:
        """With no copy, if the offset and the address are equally far into their pages."""
        head = -offset % PAGE
        whole = (nbytes - head) // PAGE * PAGE if (address - offset) % PAGE == 0 else 0
        with staging(0) as stage:
            if whole > 0:
                self._read_around(offset, nbytes, address, head, whole, stage)
            else:
                self._read_through(offset, nbytes, address, stage)

    def _read_around(self, offset: int, nbytes: int, address: int, head: int, whole: int, stage: int) -> None:
        """Only the pages at the two ends are staged."""
        tail, copy = nbytes - head - whole, _libc.quick_library().memmove
        runs = [(stage, head and PAGE), (address + head, whole), (stage + PAGE, tail and PAGE)]
        self._fill(runs, offset - offset % PAGE, offset + nbytes)
        copy(address, stage + PAGE - head, head)
        copy(address + head + whole, stage + PAGE, tail)

    def _read_through(self, offset: int, nbytes: int, address: int, stage: int) -> None:
        skipped = offset % PAGE
        for done in range(0, nbytes, STAGING_BYTES):
            start, count = offset + done, min(STAGING_BYTES, nbytes - done)
            self._fill([(stage, round_up(skipped + count, PAGE))], start - skipped, start + count)
            _libc.library().memmove(address + done, stage + skipped, count)

    def _fill(self, runs: list[tuple[int, int]], offset: int, needed_to: int) -> None:
        """The file may end within the last page."""
        buffers = [_libc.buffer_at(*run) for run in runs if run[1]]
        while offset < needed_to:
            was_direct = self._direct
            try:
                count = os.preadv(self._fd, buffers, offset)
            except OSError as error:
                if error.errno != errno.EINVAL or not was_direct:
                    raise SpillError(
                        f"Cannot read the weights in {self.path}: {error.strerror or error}. Check that "
                        "disk, or load the model with in_place=False, which copies them."
                    ) from error
                self._direct = set_direct(self._fd, False)
                continue
            if count == 0:
                raise self._changed()
            offset += count
            drop_front(buffers, count)

    def check_unchanged(self) -> None:
        """After a read, since a write stamps the file before its bytes arrive."""
        now, opened = os.fstat(self._fd), self._opened
        self._has_changed |= (now.st_size, now.st_mtime_ns) != (opened.st_size, opened.st_mtime_ns)
        if self._has_changed or (self._watch is not None and watcher().writes_to(self._watch) > self._writes):
            raise self._changed()

    def _changed(self) -> SpillError:
        return SpillError(
            f"{self.path} has changed since the model was loaded, and weights that were only there are lost. "
            "Load the model again. If that file has to be written to, pass in_place=False, which copies "
            "them, or --no-in-place to torchspill run."
        )
