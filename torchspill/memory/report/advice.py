"""Says what would make a run faster or smaller."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchspill._sizes import format_size
from torchspill.memory.paged.lender import Lender
from torchspill.memory.pager.gpu import GpuCache
from torchspill.memory.report.stats import Stats
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.tiers.transfers import Transfers

_NOTABLE_SHARE = 0.05
# The update's traffic comes all in the forward pass, so that waits well before the link is always busy.
_BUSY_LINK = 0.6
_PASSES_TO_WARM_UP = 2
_SECONDS_IN_A_DAY = 24 * 60 * 60


class Times(NamedTuple):
    """In seconds: all of the loop's, those spent waiting for the disk, and those of the link's copies."""

    whole: float = 0.0
    stalled: float = 0.0
    on_the_link: float = 0.0


class _Counts(NamedTuple):
    time: float
    stalled: float
    written: int
    uploaded: int
    downloaded: int


class Habits:
    """What the user's loop does. Once there are later passes, the times leave out those that warm up."""

    def __init__(self, updates_on_the_cpu: bool) -> None:
        self.unfused_optimizer: str | None = None
        self.updates_on_the_cpu = updates_on_the_cpu
        self.recomputes = False
        self.passes = self.passes_in_a_step = self._passes_in_this_step = 0
        self._written = self._written_before = 0
        self.seconds = Times()
        self._start: _Counts | None = None

    def note_pass(self, transfers: Transfers, gpu: GpuCache | None) -> None:
        self.passes += 1
        self._passes_in_this_step += torch.is_grad_enabled()
        moved = (0, 0) if gpu is None else (gpu.bytes_uploaded, gpu.bytes_downloaded)
        now = _Counts(time.perf_counter(), transfers.stall_seconds, transfers.bytes_written, *moved)
        self._written_before = self._written_before if self._start else now.written
        start = self._start = self._start or now
        link = now.uploaded - start.uploaded, now.downloaded - start.downloaded
        on_the_link = 0.0 if gpu is None else gpu.gpu.link_seconds(*link)
        self.seconds = Times(now.time - start.time, now.stalled - start.stalled, on_the_link)
        self._written = now.written - start.written
        if self.passes == _PASSES_TO_WARM_UP + 1:
            self._start = now

    def written_in_the_loop(self, stats: Stats) -> int:
        return stats.bytes_written - self._written_before

    def bytes_written_a_day(self, stats: Stats) -> int:
        """If the loop ran all day. Until it has come round once, by all that it has done."""
        if self._start is None:
            return 0
        written, seconds = self._written, self.seconds.whole
        if not seconds:
            written, seconds = (
                stats.bytes_written - self._start.written,
                time.perf_counter() - self._start.time,
            )
        return int(written / seconds * _SECONDS_IN_A_DAY)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._passes_in_this_step:  # A second optimizer's step has none of its own.
            self.passes_in_a_step, self._passes_in_this_step = self._passes_in_this_step, 0
        can_fuse = isinstance(optimizer, torch.optim.Adam | torch.optim.SGD | torch.optim.Adagrad)
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self.unfused_optimizer = type(optimizer).__name__ if can_fuse and not is_fused else None


def advice(stats: Stats, habits: Habits, pager: Lender) -> Iterator[str]:
    if (op := pager.largest_op)[1]:
        yield f"raise the RAM budget to {format_size(op[1])}: {op[0]} did not fit, and ran from the disk"
    activations = pager.ram.transfers.bytes_written_by_kind[Kind.ACTIVATION.value]
    if not habits.recomputes and 2 * activations > habits.written_in_the_loop(stats) > 0:
        yield "use gradient checkpointing: activations make most of the writes"
    if habits.passes_in_a_step > 1 and pager.is_spilling():
        yield (
            f"use one larger batch in place of accumulating {habits.passes_in_a_step}: each moves the "
            "weights and the gradients again"
        )
    if habits.unfused_optimizer and (stats.bytes_read or stats.bytes_downloaded):
        yield f"pass fused=True to {habits.unfused_optimizer}: it has fewer ops and no temporaries"
    if habits.seconds.on_the_link > _BUSY_LINK * habits.seconds.whole > 0:
        held = stats.managed_bytes
        if not habits.updates_on_the_cpu and held["optimizer state"] >= held["parameter"] / 2:
            yield 'pass update_on="cpu": the link is the bottleneck, and optimizer state would not cross it'
        yield "take more tokens a step: the link's traffic for weights does not grow with them"
    if habits.seconds.stalled > _NOTABLE_SHARE * habits.seconds.whole > 0:
        enough = stats.peak_bytes["disk"] + stats.peak_bytes["cpu"] + pager.bytes_in_files()
        yield "take more tokens a step: the traffic for weights and optimizer state does not grow with them"
        yield f"raise the RAM budget: {format_size(enough)} would end the traffic"
        if habits.passes > 10 and stats.compute_steps_foreseen < stats.compute_steps / 2:
            yield "use the layers in the same order in each step: reads cannot start early otherwise"
