"""Says what would make a run faster or smaller."""

import time
from collections.abc import Iterator

import torch

from torchspill._sizes import format_size
from torchspill.memory.report.stats import Stats

_NOTABLE_SHARE = 0.05
_PASSES_TO_WARM_UP = 2


class Habits:
    """What the user's loop does. Once there are later passes, the times leave out those that warm up."""

    def __init__(self) -> None:
        self.unfused_optimizer: str | None = None
        self.passes = 0
        self.seconds = self.stall_seconds = 0.0
        self._start: tuple[float, float] | None = None

    def note_pass(self, stall_seconds: float) -> None:
        self.passes += 1
        self._start = self._start or (time.perf_counter(), stall_seconds)
        self.seconds, self.stall_seconds = (
            time.perf_counter() - self._start[0],
            stall_seconds - self._start[1],
        )
        if self.passes == _PASSES_TO_WARM_UP + 1:
            self._start = time.perf_counter(), stall_seconds

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        can_fuse = isinstance(optimizer, torch.optim.Adam | torch.optim.SGD | torch.optim.Adagrad)
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self.unfused_optimizer = type(optimizer).__name__ if can_fuse and not is_fused else None


def advice(stats: Stats, habits: Habits) -> Iterator[str]:
    if habits.unfused_optimizer and (stats.bytes_read or stats.bytes_downloaded):
        yield f"pass fused=True to {habits.unfused_optimizer}: it has fewer ops and no temporaries"
    if habits.stall_seconds > _NOTABLE_SHARE * habits.seconds > 0:
        enough = stats.peak_bytes["disk"] + stats.peak_bytes["cpu"]
        yield "take more tokens a step: the traffic for weights and optimizer state does not grow with them"
        yield f"raise the RAM budget: {format_size(enough)} would end the traffic"
        waits = stats.stall_seconds_by_cause
        if sum(s for cause, s in waits.items() if cause.startswith("activation")) > stats.stall_seconds / 2:
            yield "use gradient checkpointing: most of the waiting is for activations"
        if habits.passes > 10 and stats.compute_steps_foreseen < stats.compute_steps / 2:
            yield "use the layers in the same order in each step: reads cannot start early otherwise"
