"""Placement policies: how many managed bytes stay on the device that computes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torchspill._sizes import MIB
from torchspill.errors import OptionError


@dataclass(frozen=True)
class Room:
    """One tier's memory. ``capacity`` is all that the process can have; a budget of None is "auto"."""

    tier: str
    capacity: int
    budget: int | None
    peak_unmanaged: int

    def limit(self) -> int:
        """The hard cap. "auto" leaves the measured peak, with a margin for what has not been seen yet."""
        if self.budget is not None:
            return self.budget
        free = self.capacity - self.peak_unmanaged - max(self.peak_unmanaged // 4, self.capacity // 10)
        return max(free // MIB * MIB, self.capacity // 20)


class PlacementPolicy(ABC):
    """Placement is about the GPU. In host memory, every policy keeps what the limit allows."""

    def kept_bytes(self, room: Room) -> int:
        """The most that stays in the tier beyond what the running op needs."""
        return room.limit() if room.tier == "cpu" else self._kept_on_gpu(room)

    @abstractmethod
    def _kept_on_gpu(self, room: Room) -> int: ...


class CpuPolicy(PlacementPolicy):
    """Nothing stays on the GPU."""

    def _kept_on_gpu(self, room: Room) -> int:
        return 0


class CudaPolicy(PlacementPolicy):
    """Everything stays on the GPU, up to a budget if one is given."""

    def _kept_on_gpu(self, room: Room) -> int:
        return room.capacity if room.budget is None else room.budget


class AutoPolicy(PlacementPolicy):
    """What fits beside the measured peak of unmanaged memory stays on the GPU."""

    def _kept_on_gpu(self, room: Room) -> int:
        return max(min(room.limit(), room.capacity - room.peak_unmanaged), 0)


_POLICIES: dict[str, type[PlacementPolicy]] = {"auto": AutoPolicy, "cpu": CpuPolicy, "cuda": CudaPolicy}


def policy_named(placement: str) -> PlacementPolicy:
    if not isinstance(placement, str) or placement not in _POLICIES:
        raise OptionError(f'placement must be "auto", "cpu" or "cuda", not {placement!r}.')
    return _POLICIES[placement]()
