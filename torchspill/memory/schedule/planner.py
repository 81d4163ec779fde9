"""Turns a schedule and a budget into transfers. Pure: it moves nothing and reads no clock."""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from torchspill.memory.schedule.schedule import Schedule
from torchspill.memory.stateful.blocks import Mode


@dataclass(frozen=True)
class Plan:
    """By position in the schedule.

    ``horizon``: the last position whose blocks should be on their way in by then.
    ``write_back``: the roles that have just had their last write before they are evicted.
    ``spills``: whether the budget is too small to hold everything.
    """

    horizon: list[int]
    write_back: dict[int, set[Hashable]]
    spills: bool


def prefetch_bytes(budget: int) -> int:
    return budget // 4


def slack_bytes(budget: int) -> int:
    """Memory that is on its way out, or is pooled, so that making room seldom waits or faults."""
    return budget // 8


def make_plan(schedule: Schedule, budget: int, budget_above: int = 0) -> Plan:
    """``budget_above`` is that of a faster tier which this one feeds, and so must look further ahead than."""
    horizon = _horizons(schedule, prefetch_bytes(budget) + prefetch_bytes(budget_above))
    spills, _ = _simulate(schedule, budget)
    if not spills:
        return Plan(horizon, {}, spills)
    _, write_back = _simulate(schedule, budget - prefetch_bytes(budget) - slack_bytes(budget))
    return Plan(horizon, write_back, spills)


def _horizons(schedule: Schedule, window: int) -> list[int]:
    """Looks ahead until the distinct blocks reach ``window`` bytes, and never a whole lap."""

    def needed(position: int) -> list[tuple[Hashable, int]]:
        return [(role, size) for role, size, mode in schedule[position].accesses if mode is not Mode.FREE]

    horizons = []
    ahead: Counter[tuple[Hashable, int]] = Counter()
    nbytes = last = 0
    for position in range(len(schedule)):
        last = max(last, position)
        while nbytes < window and last < position + len(schedule) - 1:
            last += 1
            for role, size in needed(last):
                nbytes += 0 if ahead[role, size] else size
                ahead[role, size] += 1
        horizons.append(last)
        for role, size in needed(position + 1) if last > position else ():
            ahead[role, size] -= 1
            nbytes -= 0 if ahead[role, size] else size
    return horizons


def _simulate(schedule: Schedule, capacity: int) -> tuple[bool, dict[int, set[Hashable]]]:
    """Evicts the farthest next use for two laps: the first only fills memory, as the last pass did."""
    lap = len(schedule)
    held: dict[Hashable, tuple[int, int]] = {}  # role: (next use, bytes)
    written_at: dict[Hashable, int] = {}
    farthest: list[tuple[int, int, Hashable]] = []
    write_back: dict[int, set[Hashable]] = {}
    used, pushes = 0, itertools.count()
    spills = False
    for now in range(2 * lap):
        position, accesses = now % lap, schedule[now].accesses
        for role, size, mode in accesses:
            used -= held.pop(role, (0, 0))[1]
            if mode is Mode.FREE:
                written_at.pop(role, None)
            else:
                used += size
                if mode is not Mode.READ:
                    written_at[role] = position
        while used > capacity and held:
            use, _, victim = heapq.heappop(farthest)
            if held.get(victim, (None, 0))[0] == -use:
                spills = True
                used -= held.pop(victim)[1]
                written = written_at.pop(victim, None)
                if written is not None and now >= lap:
                    write_back.setdefault(written, set()).add(victim)
        for role, size, mode in accesses:
            if mode is not Mode.FREE:
                following = schedule.next_use(role, position)
                assert following is not None  # The second lap holds every role again.
                use = now - position + following
                held[role] = (use, size)
                heapq.heappush(farthest, (-use, next(pushes), role))
    return spills, write_back
