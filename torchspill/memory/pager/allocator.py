"""Keeps the memory that is not managed (what the running layer allocates) from piling up in malloc.

glibc seldom reuses the hole that a freed tensor leaves, because an aligned request asks for a little more
than its size, so its heap grows by most of what a step allocates. Trimming gives the holes back. That alone
is slow, as each new tensor then faults in page by page, so the heap is also put on huge pages.

Huge pages still have to be zeroed, which is a tenth of a step. So where there is a compiler, a large model's
tensors come from the arena in ops/csrc/arena.cpp, which reuses its holes and seldom needs trimming.
"""

import contextlib
import ctypes
import mmap
import threading
import time
import weakref
from collections.abc import Callable

from torchspill import _libc
from torchspill._sizes import MIB
from torchspill.errors import BuildError
from torchspill.memory.pager.peaks import MOST_HOLES_ALLOWED, Peaks
from torchspill.ops.arena import ArenaBuilder
from torchspill.ops.toolchain import REFERENCE, chosen_kernels

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MALLOC_SETTINGS = {
    # As high as glibc goes. What it maps by itself is on small pages.
    _M_MMAP_THRESHOLD: 32 * MIB,
    # New heap is on small pages until the next check, so it grows seldom, and shrinks only when trimmed.
    _M_TOP_PAD: 256 * MIB,
    _M_TRIM_THRESHOLD: 2**31 - 1,
}
# The holes between tensors are about as large as the tensors.
_LEAST_HOLES_ALLOWED = 32 * MIB
_BYTES_BETWEEN_TRIMS = 32 * MIB
_SECONDS_BETWEEN_CHECKS = 0.002
# The system's peak takes longer to read. A spike that matters takes longer still to make.
_SECONDS_BETWEEN_PEAKS = 0.01
# Between ops on paged tensors, nothing checks on the arena.
_MOST_IDLE_IN_TRAINING = 512 * MIB
# Smaller models would not win back the arena's build.
_MANAGED_BYTES_FOR_THE_ARENA = 64 * MIB


class _Arena:
    """There is one try in a process. Without it, training is only slower."""

    def __init__(self) -> None:
        self.library: ctypes.CDLL | None = None
        self._tried = threading.Lock()
        self._users: set[int] = set()

    def install(self) -> None:
        if self._tried.acquire(blocking=False) and chosen_kernels() != REFERENCE:
            with contextlib.suppress(BuildError):
                library = ArenaBuilder().load()
                self.library = library if library.torchspill_arena_install() else None

    def add_user(self, user: int) -> None:
        self._users.add(user)
        self._set_bound()

    def remove_user(self, user: int) -> None:
        self._users.discard(user)
        self._set_bound()

    def _set_bound(self) -> None:
        if self.library is not None:
            self.library.torchspill_arena_keep(
                _MOST_IDLE_IN_TRAINING if self._users else _LEAST_HOLES_ALLOWED
            )


_arena = _Arena()


class Allocator:
    """Measures the process's unmanaged memory and, if ``tune``, makes glibc give back what is free."""

    def __init__(self, tune: bool) -> None:
        self._libc = _libc.library()
        self.may_tune = tune
        self._tune = tune and hasattr(self._libc, "malloc_trim")
        self._next_check = self._next_peak = 0.0
        self._needed = self._untrimmed_bytes = 0
        self._holes_allowed = _LEAST_HOLES_ALLOWED
        self._heap_end = 0
        self.peak_unreclaimable = 0
        self.peaks = Peaks(sum(_libc.resident_bytes()), _libc.peak_resident_bytes())
        self._file_backed, self._shared = _libc.resident_bytes()[1], _libc.shared_memory_bytes()
        self._file_backed_at_first = self._file_backed - self._shared
        self.trims = 0
        self._leave_arena = weakref.finalize(self, _arena.remove_user, id(self))
        if self._tune:
            self._heap_start = _heap_start()
            for setting, value in _MALLOC_SETTINGS.items():
                self._libc.mallopt(setting, value)

    def check(self, managed_bytes: int, running: Callable[[], int | None]) -> bool:
        """Trims if unmanaged memory has outgrown what was ever found in use. True on a new peak."""
        if self._tune:
            self._use_huge_pages()
        now = time.monotonic()
        if now < self._next_check:
            return False
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        anonymous, file_backed = _libc.resident_bytes()
        # What an op took and gave back since the last check was in use too.
        passing = 0 if _arena.library is None else _arena.library.torchspill_arena_fall()
        passing = min(passing, MOST_HOLES_ALLOWED)
        self._holes_allowed = min(max(self._holes_allowed, 2 * passing), MOST_HOLES_ALLOWED)
        if self._tune and anonymous - managed_bytes > self._needed + self._holes_allowed:
            self.trim()
            self._needed = max(self._needed, _libc.resident_bytes()[0] + passing - managed_bytes)
        peak = None
        if now >= self._next_peak:
            peak, self._next_peak = _libc.peak_resident_bytes(), now + _SECONDS_BETWEEN_PEAKS
        unmanaged = self.peaks.note(anonymous + file_backed, managed_bytes, peak, running())
        if unmanaged <= self.peak_unreclaimable:
            return False
        # The system takes back a mapped data set's pages by itself, but not those of shared memory.
        if file_backed != self._file_backed:
            self._file_backed, self._shared = file_backed, _libc.shared_memory_bytes()
        unreclaimable = unmanaged - max(file_backed - self._shared - self._file_backed_at_first, 0)
        risen = unreclaimable > self.peak_unreclaimable
        self.peak_unreclaimable = max(self.peak_unreclaimable, unreclaimable)
        return risen

    def trim(self) -> None:
        if self._tune:
            self.trims += 1
            self._libc.malloc_trim(0)
            if _arena.library is not None:
                _arena.library.torchspill_arena_trim()

    def note_freed(self, nbytes: int) -> None:
        """For many copies in a row, whose sources would otherwise stay in RSS beside them."""
        self._untrimmed_bytes += nbytes
        if self._untrimmed_bytes >= _BYTES_BETWEEN_TRIMS:
            self._untrimmed_bytes = 0
            self.trim()

    def begin_pass(self, managed_bytes: int) -> None:
        if self._tune and managed_bytes >= _MANAGED_BYTES_FOR_THE_ARENA:
            _arena.install()
        if self._tune:
            _arena.add_user(id(self))

    def close(self) -> None:
        self._leave_arena()
        self.trim()

    def restart(self) -> None:
        """After much has been adopted, earlier readings say nothing about what is still unmanaged."""
        self.trim()
        self._next_check = self._needed = self.peak_unreclaimable = 0

    def _use_huge_pages(self) -> None:
        end = _libc.quick_library().sbrk(0)
        if end > self._heap_end and self._heap_start:
            _libc.advise(self._heap_start, end - self._heap_start, mmap.MADV_HUGEPAGE)
        self._heap_end = end


def _heap_start() -> int | None:
    with open("/proc/self/maps", "rb") as maps:
        return next((int(line.split(b"-")[0], 16) for line in maps if line.endswith(b"[heap]\n")), None)
