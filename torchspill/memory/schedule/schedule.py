"""The accesses of one pass over the model, as a prediction of the next.

A *compute step* is one op, or one slice of one. A *role* names a block in a way that holds from one pass
to the next, though gradients and activations are new objects each time.
"""

import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torchspill.memory.stateful.blocks import Mode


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
        self.uses: dict[Hashable, list[int]] = {}
        self._positions: dict[tuple[str, Hashable], list[int]] = {}
        for position, step in enumerate(steps):
            self._positions.setdefault((step.op, step.accesses[0].role), []).append(position)
            for access in step.accesses:
                self.uses.setdefault(access.role, []).append(position)
        for uses in self.uses.values():
            uses.append(uses[0] + len(steps))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, position: int) -> Step:
        return self.steps[position % len(self.steps)]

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
        # Steps are skipped more often than repeated, so a tie goes to the later.
        return min(reversed(positions[max(later - 1, 0) : later + 1]), key=lambda at: abs(at - expected))
