"""The pager's lock, which keeps out signal handlers as well as other threads.

Python runs a handler between any two bytecodes. Ctrl-C in the middle of a move would leave a block half
moved, and a handler that saves the model on SIGTERM would find it so.
"""

import _signal  # type: ignore[import-not-found]  # signal's own wrappers would cost more than the op.
import ctypes
import inspect
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchspill import _libc
from torchspill import _torch as private

_SIGNALS = tuple(
    int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "USR1", "USR2", "HUP", "ALRM")
)
_SECONDS_UNTIL_HUNG = 1.0
_SignalAction = ctypes.c_uint64 * 32  # Room for any platform's struct sigaction.


class _HeldSignals:
    """Stands in for the program's Python handlers while the main thread holds a lock."""

    def __init__(self) -> None:
        self.patient_until = 0.0
        self._depth = 0
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        # Not their frames, whose tensors would keep blocks pinned.
        self._pending: list[int] = []
        self.interrupts: list[BaseException] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C is not held, so that a hung disk cannot make the program deaf.
        insists = (
            number == signal.SIGINT and number in self._pending and time.monotonic() > self.patient_until
        )
        if self._depth and not insists:
            if number != signal.SIGINT or number not in self._pending:
                self._pending.append(number)
        else:
            self._pending = [held for held in self._pending if held != number]
            self._handlers[number](number, frame)

    def hold(self) -> None:
        if not self._depth:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not self:
                    self._handlers[number] = handler
                    _replace_handler(number, self)
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _replace_handler(number, handler)
            self.deliver()

    def deliver(self) -> None:
        if self.interrupts:
            raise self.interrupts.pop(0)
        while self._pending:
            number = self._pending.pop(0)
            with private.as_the_caller():
                self._handlers[number](number, inspect.currentframe())


def _replace_handler(number: int, handler: Callable[..., Any]) -> None:
    """Only Python's own. What C code has set for the signal, as faulthandler does, stays."""
    action = _SignalAction()
    _libc.quick_library().sigaction(number, None, action)
    _signal.signal(number, handler)
    _libc.quick_library().sigaction(number, action, None)


_held = _HeldSignals()


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def deliver_signals() -> None:
    """For long work under the lock, at a point where everything is in order."""
    if _on_main_thread():
        _held.deliver()


def raise_later(interrupt: BaseException) -> None:
    """What a handler raised where it could not be passed on comes when the main thread next leaves a lock."""
    _held.interrupts.append(interrupt.with_traceback(None))


def note_progress() -> None:
    """A deferred update that was cut short between its kernel and its record would be applied twice."""
    _held.patient_until = time.monotonic() + _SECONDS_UNTIL_HUNG


class Exclusion:
    """Re-entrant."""

    def __init__(self) -> None:
        # For work that is in order at every bytecode.
        self._lock = self.without_holding_signals = threading.RLock()

    def __enter__(self) -> None:
        if _on_main_thread():
            _held.hold()
        try:
            self._lock.acquire()
        except BaseException:
            _held.release()  # Only a signal interrupts the wait, so this is the main thread.
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if _on_main_thread():
            _held.release()
