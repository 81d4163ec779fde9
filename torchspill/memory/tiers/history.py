"""Notes when each transfer ran and each wait was, for the report, the timeline and ``torch.profiler``."""

import contextlib
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torchspill import _torch as private

_MOST_KEPT = 20_000


class Cargo(NamedTuple):
    """What a transfer moves. ``verb`` is "read" or "write"."""

    verb: str
    kind: str
    name: str
    nbytes: int


class Interval(NamedTuple):
    began: float
    ended: float
    cargo: Cargo


class History:
    """``transfers`` and ``stalls`` are the latest. Any thread may add to them."""

    def __init__(self) -> None:
        self.transfers: deque[Interval] = deque(maxlen=_MOST_KEPT)
        self.stalls: deque[Interval] = deque(maxlen=_MOST_KEPT)
        self.stall_seconds: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def transferring(self, cargo: Cargo) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.transfers.append(Interval(began, time.perf_counter(), cargo))

    @contextlib.contextmanager
    def stalled(self, cargo: Cargo) -> Iterator[None]:
        began = time.perf_counter()
        with in_the_profiler(f"wait for {cargo.verb}", cargo.kind, cargo.name):
            yield
        self.stalls.append(stall := Interval(began, time.perf_counter(), cargo))
        self.stall_seconds[f"{cargo.kind} {cargo.verb}s"] += stall.ended - began


def in_the_profiler(action: str, kind: str, name: str) -> AbstractContextManager[Any]:
    if not private.is_profiling():
        return contextlib.nullcontext()
    # A trace file is JSON, in which torch does not escape a name.
    return private.profiler_range(f"torchspill::{action} {kind} " + re.sub(r"[^\w. -]", "_", name))
