"""How much of a GPU a manager has taken, and how much it may keep."""

from torchspill._gpu import Gpu
from torchspill.memory.policies import PlacementPolicy, Room
from torchspill.memory.stateful.blocks import Frame


class GpuRoom:
    """``limit`` is the hard cap on frames. ``kept`` is what may stay beyond the running op's."""

    def __init__(self, gpu: Gpu, policy: PlacementPolicy, budget: int | None) -> None:
        self.budget = budget
        self.used_bytes = self.peak_bytes = self.peak_unmanaged = 0
        self._gpu = gpu
        self._policy = policy
        self._has_seen_a_step = False
        self._last_unmanaged, _, self._last_turnover, _ = gpu.usage()
        self._least_since_measured = 0
        self.measure_capacity()

    def charge(self, nbytes: int) -> None:
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self._least_since_measured = min(self._least_since_measured, self.used_bytes)

    def measure_capacity(self) -> None:
        """Other processes take and give back memory too. Failures so far count as dealt with."""
        self._failures = self._gpu.usage().failures
        self.capacity = self._gpu.capacity()
        self._decide()

    def measure_unmanaged(self) -> None:
        """torch's peak is the user's to reset, so a spike since the last call is known only by two bounds."""
        now, peak, turnover, failures = self._gpu.usage()
        spike = min(peak - self._least_since_measured, self._last_unmanaged + turnover - self._last_turnover)
        if failures > self._failures:  # In an op that had no paged operand. It leaves no peak to go by.
            self._failures, spike = failures, max(spike, self.capacity - self.used_bytes // 2)
        self._last_unmanaged, self._last_turnover = now - self.used_bytes, turnover
        self._least_since_measured = self.used_bytes
        if (unmanaged := max(self._last_unmanaged, spike)) > self.peak_unmanaged:
            self.peak_unmanaged = unmanaged
            self._decide()

    def note_whole_step(self) -> None:
        if not self._has_seen_a_step:
            self._has_seen_a_step = True
            self._decide()

    def _decide(self) -> None:
        # Until a step has been measured, half of the GPU is left to it.
        guess = 0 if self._has_seen_a_step or self.budget is not None else self.capacity // 2
        room = Room(Frame.TIER, self.capacity, self.budget, max(self.peak_unmanaged, guess))
        self.limit = self.capacity if self.budget is None else self.budget
        self.kept = self._policy.kept_bytes(room)
