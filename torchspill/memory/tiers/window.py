"""Real addresses for bytes that are on disk, for code that reads raw memory, such as savers."""

import mmap
import os
import threading
import time
import weakref

from torchspill import _libc
from torchspill._sizes import MIB
from torchspill.memory.tiers.disk import DiskRegion
from torchspill.memory.tiers.host import HostRegion, HostTier

_POLL_SECONDS = 0.005
_IDLE_SECONDS = 3.0
_GROWTH_ALLOWED = 16 * MIB


class Window:
    """Fixed addresses, at which parts of a disk region can be shown in place of ``memory``."""

    def __init__(self, memory: HostRegion) -> None:
        self.memory = memory
        self.region: DiskRegion | None = None
        self._shown: dict[int, int] = {}
        # The sweeper must never drop pages that are no longer the file's.
        self._lock = threading.Lock()

    @classmethod
    def of_size(cls, nbytes: int) -> "Window":
        return cls(HostTier(_libc.PAGE).reserve(nbytes))

    def show(self, region: DiskRegion, offset: int, nbytes: int) -> None:
        """Reads come from the file, and writes go to it."""
        region.file.check_length()  # Touching a truncated map would kill the process.
        region.forget_checksums(offset, nbytes)
        with self._lock:
            if offset not in self._shown:
                flags, at = mmap.MAP_SHARED | _libc.MAP_FIXED, self.memory.address + offset
                _libc.map_memory(nbytes, _libc.READ_WRITE, flags, at, region.file.fd, region.start + offset)
                self.region, self._shown[offset] = region, nbytes
        _sweeper().watch(self)

    def hide(self, offset: int) -> None:
        with self._lock:
            if offset in self._shown:
                self.memory.renew(offset, self._shown.pop(offset))

    def hide_all(self) -> None:
        for offset in list(self._shown):
            self.hide(offset)
        self.region = None

    def drop_pages(self) -> None:
        """Harmless at any moment: the pages come back from the file when they are next touched."""
        with self._lock:
            for offset, nbytes in self._shown.items():
                _libc.advise(self.memory.address + offset, nbytes, mmap.MADV_DONTNEED)


class _Sweeper:
    """Mapped pages count in RSS. While a saver reads through windows, this drops them behind it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._windows: dict[int, weakref.ref[Window]] = {}
        self._deadline = 0.0

    def watch(self, window: Window) -> None:
        with self._lock:
            if not self._windows:
                threading.Thread(target=self._run, name="torchspill-windows", daemon=True).start()
            self._windows[window.memory.address] = weakref.ref(window)
            self._deadline = time.monotonic() + _IDLE_SECONDS

    def _run(self) -> None:
        _, floor = _libc.resident_bytes()
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if _libc.resident_bytes()[1] > floor + _GROWTH_ALLOWED:
                    self._deadline = time.monotonic() + _IDLE_SECONDS
                    self._drop_pages()
                    _, floor = _libc.resident_bytes()
                elif time.monotonic() > self._deadline or not any(ref() for ref in self._windows.values()):
                    self._drop_pages()
                    self._windows.clear()
                    return

    def _drop_pages(self) -> None:
        for reference in self._windows.values():
            if (window := reference()) is not None:
                window.drop_pages()


_sweepers: dict[int, _Sweeper] = {}


def _sweeper() -> _Sweeper:
    # A forked child has neither its parent's thread nor a lock that it can trust.
    return _sweepers.setdefault(os.getpid(), _Sweeper())
