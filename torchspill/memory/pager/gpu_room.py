"""How much of a GPU a manager has taken, and how much it may keep."""

import time
from collections.abc import Callable

from torchspill._gpu import Gpu
from torchspill.memory.pager.peaks import Peaks
from torchspill.memory.policies import PlacementPolicy, Room
from torchspill.memory.stateful.blocks import Frame

_SECONDS_BETWEEN_MEASUREMENTS = 0.005
_FIRST_PATIENCE = 2


class GpuRoom:
    """``limit`` is the hard cap on frames. ``kept`` is what may stay beyond the running op's.

    Gaps in torch's segments count as unmanaged when it has had to empty its cache, for they were of no use.
    """

    def __init__(self, gpu: Gpu, policy: PlacementPolicy, budget: int | None) -> None:
        self.budget = budget
        self.used_bytes = self.peak_bytes = self.peak_unmanaged = 0
        self._has_seen_a_step = False
        self._gpu = gpu
        self._policy = policy
        self._last = gpu.usage()
        self.peaks = Peaks(self._last.now, self._last.peak)
        self._last_unmanaged = self._last.now
        self._most_since_measured = 0
        self._next_measurement = 0.0
        self._peak_before_this_pass = 0
        self._is_short = False
        # After a shortage: the most that may stay, and for how many more passes. The next lasts longer.
        self._ceiling: int | None = None
        self._passes_left = 0
        self._patience = _FIRST_PATIENCE
        self.measure_capacity()

    def charge(self, nbytes: int) -> None:
        used = self.used_bytes = self.used_bytes + nbytes
        if nbytes > 0:
            self._most_since_measured = max(self._most_since_measured, used)
            self.peak_bytes = max(self.peak_bytes, used)

    def measure_capacity(self) -> None:
        """Other processes take and give back memory too."""
        self.capacity = self._gpu.capacity()
        self._decide()

    @property
    def measures_each_op(self) -> bool:
        """Otherwise it goes by the clock."""
        return not self._has_seen_a_step or self._ceiling is not None

    def measure_unmanaged(self, arriving_bytes: int, running: Callable[[], int | None]) -> None:
        """``arriving_bytes`` are managed, and not yet charged.

        torch's peak is the user's to reset, so a spike since the last call shows only if that has just risen.
        If the last call was an op ago, what has been allocated since is a close bound too.
        """
        if not self.measures_each_op and time.monotonic() < self._next_measurement:
            return
        self._next_measurement = time.monotonic() + _SECONDS_BETWEEN_MEASUREMENTS
        last, usage, spike = self._last, self._gpu.usage(), 0
        self.peaks.note(usage.now, self.used_bytes + arriving_bytes, usage.peak, running())
        if usage.peak > last.peak:
            spike = usage.peak - self._most_since_measured
        if usage.turnover is not None and last.turnover is not None and (spike or self.measures_each_op):
            by_turnover = self._last_unmanaged + usage.turnover - last.turnover
            spike = min(usage.peak - self._most_since_measured, by_turnover)
        self._last, self._most_since_measured = usage, self.used_bytes + arriving_bytes
        self._last_unmanaged = usage.now - self._most_since_measured
        stranded = usage.gaps if usage.flushes > last.flushes else 0
        if (unmanaged := max(self._last_unmanaged, spike) + stranded) > self.peak_unmanaged:
            self.peak_unmanaged = unmanaged
            self._decide()

    def note_peak(self, module: int | None) -> None:
        usage = self._gpu.usage()
        self.peaks.note(usage.now, self.used_bytes, usage.peak, module)

    def forget_unmanaged(self) -> None:
        """After much has been adopted, earlier readings say nothing about what is still unmanaged."""
        self.peak_unmanaged = self._peak_before_this_pass = 0
        self._last, self._most_since_measured, self._next_measurement = self._gpu.usage(), self.used_bytes, 0
        self._decide()

    # --- Shortages ---

    def lacking_for(self, nbytes: int) -> int:
        """The least that would have to be freed."""
        self.measure_capacity()
        return nbytes - (self.capacity - self._gpu.usage().now)

    def back_off(self, nbytes: int) -> None:
        if self._ceiling is None:
            self._passes_left, self._patience = self._patience, 2 * self._patience
        self._ceiling = max(min(self.used_bytes, self.kept) - nbytes, 0)
        self._decide()

    def note_shortage(self) -> None:
        """What this pass takes is not held against later ones: it may be cuDNN's probe, or a batch finder's.

        If it is no probe, the next passes will measure it, while the ceiling leaves room for it.
        """
        self._is_short = True

    def begin_pass(self, *, after_another: bool) -> None:
        if self._is_short:
            self.peak_unmanaged = self._peak_before_this_pass
            self._last, self._most_since_measured = self._gpu.usage(), self.used_bytes
        else:
            self._has_seen_a_step |= after_another
        self._peak_before_this_pass, self._is_short = self.peak_unmanaged, False
        self._passes_left -= 1
        if self._ceiling is not None and self._passes_left < 0:
            self._ceiling = None
            self.capacity = self._gpu.capacity()
        self._decide()

    def _decide(self) -> None:
        # Until a step has been measured, half of the GPU is left to it.
        guess = 0 if self._has_seen_a_step or self.budget is not None else self.capacity // 2
        room = Room(Frame.TIER, self.capacity, self.budget, max(self.peak_unmanaged, guess))
        self.limit = self.capacity if self.budget is None else self.budget
        self.kept = self._policy.kept_bytes(room)
        if self._ceiling is not None:
            self.kept = min(self.kept, self._ceiling)
