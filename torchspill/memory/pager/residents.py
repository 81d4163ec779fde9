"""What a tier holds, and the order in which to evict it."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from torchspill.memory.containers import BaseSTContainer, HeapSTContainer, QueueSTContainer
from torchspill.memory.schedule.forecast import Forecast, Outlook, UsesOfBlocks
from torchspill.memory.stateful.blocks import Block, Frame

Unit = TypeVar("Unit", Block, Frame)


class Residents(Generic[Unit]):
    """Each is in exactly one of: pinned, the container of victims, or leaving (once its copies are done)."""

    def __init__(self, tier: str, forecast: Forecast, outlook: Outlook, eviction: str) -> None:
        self.leaving: dict[Unit, None] = {}
        self.leaving_bytes = 0
        self.victims: BaseSTContainer = QueueSTContainer({}, 0, tier)
        self._tier = tier
        self._forecast = forecast
        self._outlook = outlook
        self._use_heap = eviction == "heap"
        self._units: dict[Unit, None] = {}  # Least recently used first.
        # They enter the container only when a victim is wanted, which in a tier with room is never.
        self._offered: dict[Unit, None] = {}

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._units)

    def add(self, unit: Unit) -> None:
        self._units[unit] = None

    def remove(self, unit: Unit) -> None:
        self.keep(unit)
        self.withdraw(unit)
        del self._units[unit]

    def offer(self, unit: Unit) -> None:
        self._offered.pop(unit, None)
        self._offered[unit] = None

    def withdraw(self, unit: Unit) -> None:
        self._offered.pop(unit, None)
        self.victims.discard(unit)

    def mark_used(self, unit: Unit) -> None:
        del self._units[unit]
        self._units[unit] = None
        self.offer(unit)

    def next_victim(self) -> Unit | None:
        for unit in self._offered:
            if not unit.pins and unit not in self.leaving:
                self.victims.push(unit, self._forecast.position)
        self._offered.clear()
        return self.victims.pop()  # type: ignore[return-value]

    def mark_leaving(self, unit: Unit) -> None:
        if unit not in self.leaving:
            self.leaving[unit] = None
            self.leaving_bytes += unit.size

    def keep(self, unit: Unit) -> None:
        """Calls off the eviction of one that is wanted after all."""
        if unit in self.leaving:
            del self.leaving[unit]
            self.leaving_bytes -= unit.size

    def reorder(self) -> None:
        """The queue serves while there is no schedule to follow."""
        schedule = self._outlook.schedule
        if self._use_heap and schedule is not None and self._forecast.following:
            self.victims = HeapSTContainer(UsesOfBlocks(schedule), 2 * len(schedule), self._tier)
        else:
            self.victims = QueueSTContainer({}, 0, self._tier)
        self._offered = self._units.copy()

    def rekey(self, jumped: range, units: Iterable[Unit]) -> None:
        """The next uses of ``units``, those of the steps that were jumped over, have changed."""
        if isinstance(self.victims, HeapSTContainer):
            if len(jumped) > len(self._units):
                self.reorder()
                return
            for unit in units:
                if unit in self._units:
                    self.offer(unit)
