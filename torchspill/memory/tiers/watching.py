"""Hears of writes to a file from the kernel, since a writer can set the file's time back, as `cp -p` does."""

import contextlib
import ctypes
import os
import struct
import threading
import weakref

from torchspill import _libc

_IN_MODIFY, _IN_Q_OVERFLOW = 0x2, 0x4000
_EVENT = struct.Struct("iIII")


class Watch:
    """Shared by all that have its file open."""

    writes = 0


class Watcher:
    def __init__(self) -> None:
        self._fd = _checked(_libc.library().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def watch(self, fd: int) -> Watch:
        libc, path = _libc.library(), f"/proc/self/fd/{fd}".encode()
        with self._lock:
            number = _checked(libc.inotify_add_watch(self._fd, path, _IN_MODIFY))
            return self._watches.setdefault(number, Watch())

    def writes_to(self, watch: Watch) -> int:
        with self._lock, contextlib.suppress(BlockingIOError):
            while True:
                for number, mask, _, _ in _EVENT.iter_unpack(os.read(self._fd, 256 * _EVENT.size)):
                    for each, written in list(self._watches.items()):
                        written.writes += bool(
                            mask & _IN_Q_OVERFLOW or (each == number and mask & _IN_MODIFY)
                        )
        return watch.writes


_watchers: dict[int, Watcher] = {}


def watcher() -> Watcher:
    """A user may have few, so a process has one. A forked child would take its parent's events."""
    if os.getpid() not in _watchers:
        _watchers[os.getpid()] = Watcher()
    return _watchers[os.getpid()]


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
