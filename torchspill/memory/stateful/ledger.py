"""Counts the bytes of StatefulTensors."""

import threading
from collections import defaultdict

from torchspill.memory.stateful.state import TensorState

# A tier and a state. What has no tier has no bytes.
Entry = tuple[str | None, TensorState]


class Ledger:
    """Bytes by tier and by state, for the StatefulTensors that were made with this ledger."""

    def __init__(self) -> None:
        self._bytes: defaultdict[Entry, int] = defaultdict(int)
        # Re-entrant, because garbage collection may free a tensor in the middle of an entry.
        self._lock = threading.RLock()

    def total(self, tier: str | None = None, state: TensorState | None = None) -> int:
        """The bytes in ``tier`` and ``state``. None stands for all."""
        with self._lock:
            entries = self._bytes.copy()
        return sum(n for (at, held), n in entries.items() if tier in (None, at) and state in (None, held))

    def add(self, tier: str, state: TensorState, nbytes: int) -> None:
        with self._lock:
            self._bytes[tier, state] += nbytes

    def move(self, old: Entry, old_nbytes: int, new: Entry, new_nbytes: int) -> None:
        with self._lock:
            self._bytes[old] -= old_nbytes
            self._bytes[new] += new_nbytes
