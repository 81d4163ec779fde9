"""Keeps where the bytes were during the last step, and when they moved."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torchspill.memory.pager.in_place import InPlace
from torchspill.memory.pager.leases import Leases
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.stateful.blocks import Frame, Kind
from torchspill.memory.stateful.storage import PagedStorage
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

    def __init__(
        self, ram: RamCache, leases: Leases, in_place: Iterable[InPlace], storages: Iterable[PagedStorage]
    ) -> None:
        self._ram = ram
        self._leases = leases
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
            self._ram.transfers.history.transfers.clear()
            self._ram.transfers.history.stalls.clear()

    def last_step(self) -> Recording:
        """The last whole one or, if there is none, what has happened so far."""
        return self._last_step or self._so_far()

    def _so_far(self) -> Recording:
        for _ in range(1 if self._samples else 2):  # A chart needs two.
            self._take_sample()
        history = self._ram.transfers.history
        return Recording(list(self._samples), _copy_of(history.transfers), _copy_of(history.stalls))

    def _take_sample(self) -> None:
        began, ram, gpu = time.perf_counter(), self._ram, self._leases.gpu
        cost_before = time.thread_time()
        held: Counter[tuple[str, Kind]] = Counter()
        for in_place in self._in_place:
            held.update({(in_place.cache.tier, kind): n for kind, n in in_place.bytes_by_kind().items() if n})
        for storage in () if all(in_place.has_everything for in_place in self._in_place) else self._storages:
            kind = storage.label.kind
            for block in storage.blocks:
                if block.frame is not None:
                    held[Frame.TIER, kind] += block.size
                if block.is_in_ram:
                    held[ram.host.name, kind] += block.size
                if block.copy is not None:
                    held[ram.disk.name, kind] += block.size
        limits: dict[str, int | None] = {} if gpu is None else {Frame.TIER: gpu.room.limit}
        limits |= {ram.host.name: ram.limit, ram.disk.name: ram.disk.budget}
        link = (0, 0) if gpu is None else (gpu.bytes_uploaded, gpu.bytes_downloaded)
        self._samples.append(Sample(began, held, limits, *link))
        if len(self._samples) > _MOST_SAMPLES:
            self._samples, self._spacing = self._samples[::2], 2 * self._spacing
        # By this thread's own time, or one pause would leave a long gap.
        self._due = began + self._spacing * (time.thread_time() - cost_before)


def _copy_of(intervals: deque[Interval]) -> list[Interval]:
    return list(intervals.copy())  # In one go, as other threads add to it.
