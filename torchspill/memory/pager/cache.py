"""What RAM and the GPU have in common: each is a cache over what is below it, and makes room in one way."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torchspill.errors import TorchspillError
from torchspill.memory.pager.residents import Residents, Unit
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.schedule.planner import slack_bytes
from torchspill.memory.stateful.blocks import Frame

Need = TypeVar("Need")


class Cache(ABC, Generic[Unit, Need]):
    """It holds units, and is asked for room for a need. Callers hold the pager's lock."""

    # Whether freeing a unit that is still being written back holds up the host.
    _FREEING_WAITS: bool

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The most that it keeps."""

    def __init__(self, tier: str, forecast: Forecast, eviction: str) -> None:
        self.tier = tier
        self.outlook = forecast.new_outlook(on_gpu=tier == Frame.TIER)
        self.residents: Residents[Unit] = Residents(tier, forecast, self.outlook, eviction)
        # Managed bytes in ordinary memory, which cannot be evicted. Units give way to them.
        self.held_elsewhere = 0
        # For what is in place. It counts as used.
        self.bytes_set_aside = 0
        self._forecast = forecast
        self._writes_failing = False

    @property
    def made_room_for(self) -> int:
        return min(self.held_elsewhere, self.capacity // 2)

    @property
    def target(self) -> int:
        return self.capacity - min(self.held_elsewhere, self.capacity // 2)

    def set_aside(self, nbytes: int) -> None:
        self._charge(nbytes - self.bytes_set_aside)
        self.bytes_set_aside = nbytes

    def _make_room(self, need: Need, target: int, *, wait: bool) -> bool:
        """With ``wait``, False means that only what is pinned is left."""
        residents = self.residents
        while (short := self._bytes_with(need) - target) > 0:
            if self._release_unwanted(need):
                continue
            idle = self._idle_bytes()
            enough = residents.leaving_bytes + idle >= short
            # Once one victim has to be waited for, more are sent after it, for the next time.
            if residents.leaving_bytes < short + slack_bytes(target) and self._send_off(enough or not wait):
                continue
            if idle and (idle >= short or not residents.leaving):
                self._release_idle()
            elif residents.leaving and (wait or (enough and not self._FREEING_WAITS)):
                self._finish_leaving(next(iter(residents.leaving)))
            else:
                return False
        return True

    def _send_off(self, optional: bool) -> bool:
        """Whether it is worth looking again. With a full disk, what is clean can still go."""
        residents = self.residents
        victim = (self._clean_victim() if self._writes_failing else None) or residents.next_victim()
        if victim is None:
            return False
        if optional and self._is_needed_soon(victim):
            residents.offer(victim)
            return False
        try:
            self._start_leaving(victim)
        except TorchspillError:
            residents.offer(victim)
            if optional:
                return False
            if self._writes_failing:
                raise
            self._writes_failing = True
        return True

    def _clean_victim(self) -> Unit | None:
        for unit in self.residents:
            if not unit.pins and unit not in self.residents.leaving and self._is_clean(unit):
                self.residents.withdraw(unit)
                return unit
        return None

    def _idle_bytes(self) -> int:
        """Memory that holds nothing, and is kept for reuse."""
        return 0

    def _release_idle(self) -> None:
        raise NotImplementedError

    def _release_unwanted(self, need: Need) -> bool:
        """Gives back some idle memory, if there is any that is not worth an eviction."""
        return False

    @abstractmethod
    def make_room(self, nbytes: int) -> bool:
        """For memory that is no unit's. False if only what is pinned is left."""

    @abstractmethod
    def _charge(self, nbytes: int) -> None: ...

    @abstractmethod
    def _bytes_with(self, need: Need) -> int:
        """What the cache would take with the need met."""

    @abstractmethod
    def _is_needed_soon(self, unit: Unit) -> bool: ...

    @abstractmethod
    def _is_clean(self, unit: Unit) -> bool: ...

    @abstractmethod
    def _start_leaving(self, unit: Unit) -> None:
        """Starts to write it back. It is then gone, or is among those that are leaving."""

    @abstractmethod
    def _finish_leaving(self, unit: Unit) -> None: ...
