"""Says what would make a run faster or smaller."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchspill._sizes import format_size
from torchspill.memory.pager.gpu import GpuCache
from torchspill.memory.report.stats import Stats

_NOTABLE_SHARE = 0.05
# The update's traffic comes all in the forward pass, so that waits well before the link is always busy.
_BUSY_LINK = 0.6
_PASSES_TO_WARM_UP = 2


class Times(NamedTuple):
    """In seconds: all of the loop's, those spent waiting for the disk, and those of the link's copies."""

    whole: float = 0.0
    stalled: float = 0.0
    on_the_link: float = 0.0


class Habits:
    """What the user's loop does. Once there are later passes, the times leave out those that warm up."""

    def __init__(self, updates_on_the_cpu: bool) -> None:
        self.unfused_optimizer: str | None = None
        self.updates_on_the_cpu = updates_on_the_cpu
        self.passes = 0
        self.seconds = Times()
        self._start: tuple[float, float, tuple[int, int]] | None = None

    def note_pass(self, stall_seconds: float, gpu: GpuCache | None) -> None:
        self.passes += 1
        moved = (0, 0) if gpu is None else (gpu.bytes_uploaded, gpu.bytes_downloaded)
        now = time.perf_counter(), stall_seconds, moved
        began, stalled, (up, down) = self._start = self._start or now
        on_the_link = 0.0 if gpu is None else gpu.gpu.link_seconds(moved[0] - up, moved[1] - down)
        self.seconds = Times(now[0] - began, stall_seconds - stalled, on_the_link)
        if self.passes == _PASSES_TO_WARM_UP + 1:
            self._start = now

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        can_fuse = isinstance(optimizer, torch.optim.Adam | torch.optim.SGD | torch.optim.Adagrad)
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self.unfused_optimizer = type(optimizer).__name__ if can_fuse and not is_fused else None


def advice(stats: Stats, habits: Habits, bytes_in_files: int) -> Iterator[str]:
    if habits.unfused_optimizer and (stats.bytes_read or stats.bytes_downloaded):
        yield f"pass fused=True to {habits.unfused_optimizer}: it has fewer ops and no temporaries"
    if habits.seconds.on_the_link > _BUSY_LINK * habits.seconds.whole > 0:
        held = stats.managed_bytes
        if not habits.updates_on_the_cpu and held["optimizer state"] >= held["parameter"] / 2:
            yield 'pass update_on="cpu": the link is the bottleneck, and optimizer state would not cross it'
        yield "take more tokens a step: the link's traffic for weights does not grow with them"
    if habits.seconds.stalled > _NOTABLE_SHARE * habits.seconds.whole > 0:
        enough = stats.peak_bytes["disk"] + stats.peak_bytes["cpu"] + bytes_in_files
        yield "take more tokens a step: the traffic for weights and optimizer state does not grow with them"
        yield f"raise the RAM budget: {format_size(enough)} would end the traffic"
        waits = stats.stall_seconds_by_cause
        if sum(s for cause, s in waits.items() if cause.startswith("activation")) > stats.stall_seconds / 2:
            yield "use gradient checkpointing: most of the waiting is for activations"
        if habits.passes > 10 and stats.compute_steps_foreseen < stats.compute_steps / 2:
            yield "use the layers in the same order in each step: reads cannot start early otherwise"
