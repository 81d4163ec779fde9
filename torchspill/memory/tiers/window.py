"""Real addresses for bytes that are on disk, for savers, and for kernels whose operands exceed the budget."""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from torchspill import _libc
from torchspill._sizes import KIB, MIB
from torchspill.memory.tiers.disk import DiskRegion

# Reading from the page cache maps some MiB in this time.
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.0002, 0.005
_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 3.0
_GROWTH_ALLOWED = 4 * MIB
# Code is paged in too, and stays. The floor follows it by this much a sweep.
_LIBRARY_PAGES = 16 * KIB
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _libc.MAP_NORESERVE


class Window:
    """An address range for life. It is ordinary memory until it shows a disk region."""

    def __init__(self, nbytes: int) -> None:
        self.address = _libc.map_memory(nbytes, _libc.READ_WRITE, _ANONYMOUS)
        self.nbytes = nbytes
        self.region: DiskRegion | None = None
        weakref.finalize(self, _libc.library().munmap, self.address, nbytes).atexit = False

    def show(self, region: DiskRegion) -> None:
        """Reads come from the file, and writes go to it."""
        region.file.check_length()  # Touching a truncated map would kill the process.
        region.forget_checksums()
        if region is not self.region:
            flags = mmap.MAP_SHARED | _libc.MAP_FIXED
            _libc.map_memory(self.nbytes, _libc.READ_WRITE, flags, self.address, region.file.fd, region.start)
            self.region = region
        _sweeper().watch(self)

    def clear(self) -> None:
        """Lets go of its memory, or its region."""
        _sweeper().forget(self)
        _libc.map_memory(self.nbytes, _libc.READ_WRITE, _ANONYMOUS | _libc.MAP_FIXED, self.address)
        self.region = None

    def drop_pages(self) -> None:
        """Harmless while it shows a region: the pages come back from the file when they are next touched."""
        _libc.advise(self.address, self.nbytes, mmap.MADV_DONTNEED)


class _Sweeper:
    """Mapped pages count in RSS. While a saver or a kernel reads windows, this drops them behind it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._windows: dict[int, Callable[[], Window | None]] = {}
        self._last_use = 0.0
        self._woken = threading.Event()
        self.kernels = 0

    def watch(self, window: Window) -> None:
        with self._lock:
            if not self._windows:
                threading.Thread(target=self._run, name="torchspill-windows", daemon=True).start()
            self._windows[window.address] = weakref.ref(window)
            self._last_use = time.monotonic()
            self._woken.set()

    def forget(self, window: Window) -> None:
        with self._lock:
            if window.address in self._windows:
                self._windows[window.address] = lambda: None  # An empty table means that no thread runs.

    def _run(self) -> None:
        _, floor = _libc.resident_bytes()
        while True:
            is_busy = self.kernels or time.monotonic() < self._last_use + _BUSY_SECONDS
            self._woken.wait(_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)
            self._woken.clear()
            with self._lock:
                floor = min(floor, mapped := _libc.resident_bytes()[1])
                if mapped > floor + _GROWTH_ALLOWED:
                    self._last_use = time.monotonic()
                    self._drop_pages()
                    floor += _LIBRARY_PAGES  # Never what is left now: a reader may be mapping more already.
                elif self._is_done():
                    self._drop_pages()
                    self._windows.clear()
                    return

    def _is_done(self) -> bool:
        is_idle = time.monotonic() > self._last_use + _IDLE_SECONDS and not self.kernels
        return is_idle or not any(reference() for reference in self._windows.values())

    def _drop_pages(self) -> None:
        for reference in self._windows.values():
            if (window := reference()) is not None:
                window.drop_pages()


@contextlib.contextmanager
def swept_throughout() -> Iterator[None]:
    """For windows that are shown inside, however long they lie unread."""
    _sweeper().kernels += 1
    try:
        yield
    finally:
        _sweeper().kernels -= 1


_sweepers: dict[int, _Sweeper] = {}


def _sweeper() -> _Sweeper:
    # A forked child has neither its parent's thread nor a lock that it can trust.
    return _sweepers.setdefault(os.getpid(), _Sweeper())
