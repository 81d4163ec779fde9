"""One line of progress on a terminal. A log gets nothing."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

_SECONDS_UNTIL_SHOWN, _SECONDS_BETWEEN_UPDATES = 1.0, 0.1
_CLEAR_LINE = "\r\x1b[K"

Item = TypeVar("Item")


def is_on_a_terminal() -> bool:
    """Of several ranks on a host, only the first is."""
    with contextlib.suppress(AttributeError, ValueError):  # It is None, or closed.
        return (
            sys.stderr.isatty()
            and os.environ.get("TERM") != "dumb"
            and os.environ.get("LOCAL_RANK", "0") == "0"
        )
    return False


def with_progress(what: str, items: Collection[Item]) -> Iterator[Item]:
    """The line appears only if the work is slow, and is erased at its end, or at an error."""
    if not is_on_a_terminal():
        yield from items
        return
    due, shown = time.monotonic() + _SECONDS_UNTIL_SHOWN, False
    try:
        for done, item in enumerate(items):
            if (now := time.monotonic()) >= due:
                due, shown = now + _SECONDS_BETWEEN_UPDATES, True
                _show(f"torchspill: {what}, {done:,} of {len(items):,} tensors")
            yield item
    finally:
        if shown:
            _show("")


def _show(text: str) -> None:
    with contextlib.suppress(OSError):  # A terminal that has hung up must not stop a save.
        print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
