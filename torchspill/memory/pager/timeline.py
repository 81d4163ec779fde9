"""Keeps where the bytes were during the last step, and when they moved."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torchspill.memory.paged.storage import PagedStorage
from torchspill.memory.pager.in_place import InPlace
from torchspill.memory.pager.mover import Mover
from torchspill.memory.pager.pins import Pins
from torchspill.memory.stateful.blocks import Frame, Kind
from torchspill.memory.tiers.history import Interval

# A sample walks over every block, so samples are this many times as far apart as one takes.
_SPACING = 150
_MOST_SAMPLES = 1000


class Sample(NamedTuple):
    time: float
    held: Counter[tuple[str, Kind]]
    limits: dict[str, int | None]
    uploaded: int
    downloaded: int


@dataclass
class Recording:
    samples: list[Sample] = field(default_factory=list)
    transfers: list[Interval] = field(default_factory=list)
    stalls: list[Interval] = field(default_factory=list)


class Timeline:
    """Callers hold the pager's lock."""

    def __init__(self, mover: Mover, pins: Pins, in_place: InPlace, storages: Iterable[PagedStorage]) -> None:
        self._mover = mover
        self._pins = pins
        self._in_place = in_place
        self._storages = storages
        self._samples: list[Sample] = []
        self._last_step: Recording | None = None
        self._spacing = _SPACING
        self._due = 0.0
        self._is_training = False

    def tick(self) -> None:
        if time.perf_counter() >= self._due:
            self._take_sample()

    def begin_pass(self, after_an_update: bool, trains: bool) -> None:
        """A step ends with an update, however many passes it took. An evaluation is no part of one."""
        was_training, self._is_training = self._is_training, trains
        if after_an_update or not was_training:
            if was_training:
                self._last_step = self._so_far()
            self._samples, self._spacing = self._samples[-1:] if was_training else [], _SPACING
            self._due = 0.0
            self._mover.transfers.history.transfers.clear()
            self._mover.transfers.history.stalls.clear()

    def last_step(self) -> Recording:
        """The last whole one or, if there is none, what has happened so far."""
        return self._last_step or self._so_far()

    def _so_far(self) -> Recording:
        for _ in range(1 if self._samples else 2):  # A chart needs two.
            self._take_sample()
        history = self._mover.transfers.history
        return Recording(list(self._samples), _copy_of(history.transfers), _copy_of(history.stalls))

    def _take_sample(self) -> None:
        began, mover, gpu = time.perf_counter(), self._mover, self._pins.gpu
        cost_before = time.thread_time()
        held: Counter[tuple[str, Kind]] = Counter()
        held.update({(mover.host.name, kind): n for kind, n in self._in_place.bytes_by_kind().items() if n})
        for storage in () if self._in_place.is_active else self._storages:
            kind = storage.label.kind
            for block in storage.blocks:
                if block.frame is not None:
                    held[Frame.TIER, kind] += block.size
                if block.tier == mover.host.name:
                    held[mover.host.name, kind] += block.size
                if block.stored:
                    held[mover.disk.name, kind] += block.size
        limits: dict[str, int | None] = {} if gpu is None else {Frame.TIER: gpu.room.limit}
        limits |= {mover.host.name: mover.limit, mover.disk.name: mover.disk.budget}
        link = (0, 0) if gpu is None else (gpu.bytes_uploaded, gpu.bytes_downloaded)
        self._samples.append(Sample(began, held, limits, *link))
        if len(self._samples) > _MOST_SAMPLES:
            self._samples, self._spacing = self._samples[::2], 2 * self._spacing
        # By this thread's own time, or one pause would leave a long gap.
        self._due = began + self._spacing * (time.thread_time() - cost_before)


def _copy_of(intervals: deque[Interval]) -> list[Interval]:
    return list(intervals.copy())  # In one go, as other threads add to it.
