"""Tells the pagers when any allocation on a GPU fails, in whatever op, so that they can make room for it."""

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

from torchspill import _gpu
from torchspill.errors import BuildError
from torchspill.memory.pager.exclusion import raise_later
from torchspill.ops.retry import MakeRoom, RetryBuilder
from torchspill.ops.toolchain import REFERENCE, chosen_kernels


class Listener(Protocol):
    def make_way(self, nbytes: int, *, is_retried: bool) -> bool:
        """For a request on the current device. Whether it has freed anything."""


class _Thread(threading.local):
    is_excused = False


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_thread = _Thread()


def listen(listener: Listener, *, may_change_the_allocator: bool) -> None:
    _listeners.add(listener)
    is_changed = may_change_the_allocator or _have_requests_retried.cache_info().currsize
    if not (is_changed and _have_requests_retried()):
        _observe_errors()


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """For an allocation that is not worth an eviction."""
    before, _thread.is_excused = _thread.is_excused, True
    try:
        yield
    finally:
        _thread.is_excused = before


def _make_way(nbytes: int, is_retried: bool) -> bool:
    if _thread.is_excused:
        return False
    # The caller is C++, to which nothing can be raised. A disk's error will come again.
    try:
        with excused():
            return any(listener.make_way(nbytes, is_retried=is_retried) for listener in list(_listeners))
    except Exception:
        return False
    except BaseException as interrupt:
        raise_later(interrupt)
        return True


_callback = MakeRoom(functools.partial(_make_way, is_retried=True))


@functools.cache
def _have_requests_retried() -> bool:
    if chosen_kernels() == REFERENCE:
        return False
    try:
        install = RetryBuilder().load().torchspill_retry_install
    except BuildError:
        return False
    install(_callback)
    atexit.register(install, MakeRoom())
    return True


@functools.cache
def _observe_errors() -> None:
    """The op fails all the same, but there is room when the program tries again."""
    _gpu.before_out_of_memory_errors(lambda nbytes: _make_way(nbytes, is_retried=False))
