"""The accesses of one pass over the model, as a prediction of the next.

A *compute step* is one op, or one slice of one. A *role* names a block in a way that holds from one pass
to the next, though gradients and activations are new objects each time.
"""

import bisect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torchspill.memory.stateful.blocks import Mode

# The op that copies between the CPU and a GPU, by way of the host alone.
HAND_OVER = "hand over"


class Access(NamedTuple):
    role: Hashable
    nbytes: int
    mode: Mode


class Step(NamedTuple):
    op: str
    accesses: tuple[Access, ...]


class Schedule:
    """Compute steps that repeat. Positions run over two laps, so that the end can see the next start."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.on_gpu: Schedule | None = None
        self.uses: dict[Hashable, list[int]] = {}
        self._positions: dict[tuple[str, Hashable], list[int]] = {}
        self._by_storage: dict[tuple[int, bool], tuple[tuple[Hashable, tuple[int, ...]], ...]] = {}
        for position, step in enumerate(steps):
            if step.accesses:
                self._positions.setdefault((step.op, step.accesses[0].role), []).append(position)
            for access in step.accesses:
                self.uses.setdefault(access.role, []).append(position)
        for uses in self.uses.values():
            uses.append(uses[0] + len(steps))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, position: int) -> Step:
        return self.steps[position % len(self.steps)]

    def by_storage(self, position: int, *, to_read: bool) -> tuple[tuple[Hashable, tuple[int, ...]], ...]:
        """A step's roles, as a storage's and its blocks' indices: all, or those whose values it needs."""
        if (found := self._by_storage.get(key := (position, to_read))) is None:
            indices: dict[Hashable, list[int]] = {}
            for access in self[position].accesses:
                role: Any = access.role
                if not to_read or access.mode in (Mode.READ, Mode.WRITE):
                    indices.setdefault(role[0], []).append(role[1])
            found = self._by_storage[key] = tuple((role, tuple(each)) for role, each in indices.items())
        return found

    def next_use(self, role: Hashable, after: int) -> int | None:
        uses = self.uses.get(role, ())
        later = bisect.bisect_right(uses, after)
        return uses[later] if later < len(uses) else None

    def locate(self, op: str, first_role: Hashable, expected: int) -> int | None:
        """The position nearest to ``expected`` where this op met this role."""
        positions = self._positions.get((op, first_role))
        if positions is None:
            return None
        later = bisect.bisect_left(positions, expected)
        if later < len(positions) and positions[later] == expected:
            return expected
        # Steps are skipped more often than repeated, so a tie goes to the later.
        return min(reversed(positions[max(later - 1, 0) : later + 1]), key=lambda at: abs(at - expected))
