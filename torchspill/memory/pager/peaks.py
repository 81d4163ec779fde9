"""Keeps the most memory that the process has held, and where in the model it was when it did.

The system, and torch for a GPU, keep a peak that sees inside ops. It is the user's to reset, so it is only
watched: when it has changed, it was reached since the last look.
"""

import bisect
from collections import deque
from operator import itemgetter

from torchspill import _torch as private
from torchspill._sizes import MIB

_MARKS_KEPT = 4096
MOST_HOLES_ALLOWED = 96 * MIB


class Whereabouts:
    """Modules go by their ids, so that none is kept alive."""

    def __init__(self) -> None:
        # The one that was last called.
        self.module: int | None = None
        # How many graph nodes had been made at some moments of recent forward passes, and the module then.
        self._marks: deque[tuple[int, int | None]] = deque(maxlen=_MARKS_KEPT)

    def now(self, in_forward: bool) -> int | None:
        """The module that is running, or whose backward pass is. A loss counts as the last one's."""
        if in_forward:
            self._marks.append((private.count_of_nodes(), self.module))
            return self.module
        if (node := private.number_of_running_node()) is None:
            return None
        index = bisect.bisect_right(self._marks, node, key=itemgetter(0))
        return self._marks[index][1] if index < len(self._marks) else self.module


class Peaks:
    """Of one device's memory, in bytes, since a manager began."""

    def __init__(self, used: int, systems_peak: int) -> None:
        self.total = used
        # The same before any module ran: while the model was built or loaded.
        self.total_at_first = used
        self.earlier = self._systems_peak = systems_peak
        # The module that had most beside it that was not managed, and how much.
        self.highest_module: int | None = None
        self.unmanaged_there = self._least_unmanaged = 0
        self._most_managed = 0

    def note(self, used: int, managed: int, systems_peak: int | None, module: int | None) -> int:
        """Returns the most that was not managed since the last look at ``systems_peak``."""
        unmanaged, self._most_managed = used - managed, max(self._most_managed, managed)
        if systems_peak is not None:
            if systems_peak != self._systems_peak:
                used, self._systems_peak = max(used, systems_peak), systems_peak
                unmanaged = max(unmanaged, used - self._most_managed)
            self._most_managed = managed
        self.total = max(self.total, used)
        self._least_unmanaged = min(self._least_unmanaged or unmanaged, unmanaged)
        # What a spike leaves idle in the allocator lifts the readings after it by a little.
        margin = min((self.unmanaged_there - self._least_unmanaged) // 4, MOST_HOLES_ALLOWED)
        if module is not None and unmanaged > self.unmanaged_there + max(margin, 0):
            self.highest_module, self.unmanaged_there = module, unmanaged
        elif module is None and self.highest_module is None:
            self.total_at_first = self.total
        return unmanaged
