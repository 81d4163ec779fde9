"""Records each pass over the model, and follows the last one like it.

A *pass* runs from one call of the model to the next, so it holds the backward and the optimizer step.
What that step defers runs in the next pass.
The forecast is only a hint: a pass that departs from it is slower, never wrong.
"""

import operator
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchspill.memory.schedule.planner import Plan, make_plan
from torchspill.memory.schedule.roles import Roles
from torchspill.memory.schedule.schedule import HAND_OVER, Access, Schedule, Step
from torchspill.memory.stateful.blocks import Backing, Block, Frame, Kind, Label, Mode
from torchspill.memory.stateful.storage import PagedStorage

_LONGEST_RECORDING = 300_000
_KEYS_KEPT = 256
_SCHEDULES_KEPT = 8
_MISSES_UNTIL_LOST = 4


class Forecast:
    """``position`` is the compute step that is running, in ``schedule``."""

    def __init__(self) -> None:
        self.roles = Roles(_LONGEST_RECORDING)
        self.schedule: Schedule | None = None
        self.position = -1
        self.passes = 0
        self.updated = False
        self.steps_seen = 0
        self.steps_foreseen = 0
        # Whether this pass has used most of some stack of experts. Until then, none is read ahead.
        self.uses_most_experts = False
        self._routed: defaultdict[Backing, set[Block]] = defaultdict(set)
        self._misses = self._newcomer_bytes = self._last_pass_of_newcomers = 0
        self._outlooks: list[Outlook] = []
        self._recording: list[tuple[str, Mapping[Block, Mode]]] = []
        self._keys: tuple[Hashable, ...] = ()
        self._known: OrderedDict[Hashable, Schedule] = OrderedDict()
        self._last_update: Hashable = None
        self._passes_since_update = 0

    @property
    def following(self) -> bool:
        return self.schedule is not None and self._misses < _MISSES_UNTIL_LOST

    @property
    def is_in_step(self) -> bool:
        return not self._misses

    # --- Passes ---

    def begin_pass(self, kind: Hashable, trains: bool, behind: bool) -> None:
        """``kind`` tells apart passes that start differently. One that is ``behind`` has updates to run."""
        self.roles.begin_pass(after_an_update=self.updated, after_an_unscheduled_pass=self.schedule is None)
        self._learn()
        if self.updated:
            self._passes_since_update = 0
        # The second key tells the last of several accumulating passes from the others.
        exact = (kind, trains, behind, self._last_update, self._passes_since_update if trains else 0)
        self._keys = (exact, (kind, trains))
        self._passes_since_update += trains
        self.passes += 1
        self.updated = False
        self.position = -1
        self._misses = 0
        self.uses_most_experts = False
        self._routed.clear()
        self.schedule = next((self._known[key] for key in self._keys if key in self._known), None)

    def _learn(self) -> None:
        recording, self._recording = self._recording, []
        if not recording:
            return

        def steps() -> Iterator[tuple[str, tuple[Any, ...]]]:
            for op, blocks in recording:
                yield op, tuple([(block.role, block.size, mode) for block, mode in blocks.items()])

        # Step by step: building them all at once would set off full collections.
        alike = (known for known in set(self._known.values()) if len(known) == len(recording))
        schedule = next((known for known in alike if all(map(operator.eq, known.steps, steps()))), None)
        if schedule is None:
            schedule = Schedule([Step(op, tuple(map(Access._make, accesses))) for op, accesses in steps()])
            if len(self._outlooks) > 1:
                schedule.on_gpu = Schedule([_as_a_gpu_sees(*step) for step in recording])
        for key in self._keys:
            self._known[key] = schedule
            self._known.move_to_end(key)
        while len(self._known) > _KEYS_KEPT or len(set(self._known.values())) > _SCHEDULES_KEPT:
            self._known.popitem(last=False)

    def clear(self) -> None:
        self.schedule = None
        for outlook in self._outlooks:
            outlook.plan = outlook.schedule = None
        for kept in (self._known, self._recording, self.roles, self._routed):
            kept.clear()

    def expect_newcomers(self, nbytes: int) -> None:
        """Storages of up to this size have just begun to move, so no schedule has them. The rest holds."""
        is_expected = self.passes <= self._last_pass_of_newcomers
        self._newcomer_bytes = max(nbytes, self._newcomer_bytes if is_expected else 0)
        self._last_pass_of_newcomers = self.passes + 1

    def note_write(self, label: Label) -> None:
        if label.kind is Kind.PARAMETER:
            self.updated, self._last_update = True, label.role

    def observe(self, op: str, blocks: Mapping[Block, Mode]) -> range:
        """Takes one compute step, and keeps ``blocks``. Returns the positions that were jumped over."""
        if self.passes and len(self._recording) < _LONGEST_RECORDING:
            self._recording.append((op, blocks))
        self.steps_seen += 1
        if self.schedule is None:
            return range(0)
        expected, first = self.position + 1, next(iter(blocks))
        if first.backing.grain and not self.uses_most_experts:
            self._note_routed(first.backing, blocks)
        found = self.schedule.locate(op, first.role, expected)
        if found is None:
            is_new = (
                self.passes <= self._last_pass_of_newcomers and first.backing.nbytes <= self._newcomer_bytes
            )
            self._misses += not (is_new or first.backing.grain)  # Each pass has its own experts.
            return range(0)
        self._misses = 0
        self.steps_foreseen += 1
        self.position = found
        for outlook in self._outlooks if found < expected else ():
            outlook.prefetched_to = found
        return range(min(found, expected), max(found, expected))

    def _note_routed(self, stack: Backing, blocks: Iterable[Block]) -> None:
        self._routed[stack].update(block for block in blocks if block.backing is stack)
        if 2 * len(self._routed[stack]) * stack.grain > stack.nbytes:
            self.uses_most_experts = True
            for outlook in self._outlooks:
                outlook.prefetched_to = self.position

    # --- Predictions ---

    def storages_at(
        self, schedule: Schedule, position: int, *, to_read: bool
    ) -> list[tuple[PagedStorage, list[Block]]]:
        """The live blocks in the roles that a step uses, or only those whose values it needs."""
        found = []
        for role, indices in schedule.by_storage(position, to_read=to_read):
            if (storage := self.roles.find(role)) is not None and (blocks := storage.blocks):
                found.append((storage, [blocks[index] for index in indices if index < len(blocks)]))
        return found

    def blocks_at(self, positions: Iterable[int]) -> Iterator[Block]:
        assert self.schedule is not None
        for position in positions:
            for _, blocks in self.storages_at(self.schedule, position, to_read=False):
                yield from blocks

    def new_outlook(self, *, on_gpu: bool) -> "Outlook":
        self._outlooks.append(Outlook(weakref.proxy(self), on_gpu))
        return self._outlooks[-1]


def _as_a_gpu_sees(op: str, blocks: Mapping[Block, Mode]) -> Step:
    """What is handed over needs no frame, and what it replaces is as good as freed."""
    if op == HAND_OVER:
        blocks = {block: Mode.FREE for block, mode in blocks.items() if mode is Mode.OVERWRITE}
    return Step(op, tuple(Access(b.role, b.size, mode) for b, mode in blocks.items() if b.backing.on_gpu))


class Outlook:
    """One tier's plan for the pass, and how far its prefetching has got."""

    def __init__(self, forecast: Forecast, on_gpu: bool) -> None:
        self.schedule: Schedule | None = None
        self._on_gpu = on_gpu
        self.plan: Plan | None = None
        self.prefetched_to = -1
        self._forecast = forecast
        self._plans: weakref.WeakKeyDictionary[Schedule, tuple[object, Plan]] = weakref.WeakKeyDictionary()

    def begin_pass(self, budget: int, budget_above: int = 0) -> None:
        schedule, budgets = self._forecast.schedule, (budget, budget_above)
        schedule = self.schedule = schedule.on_gpu if self._on_gpu and schedule is not None else schedule
        self.prefetched_to = -1
        if schedule is not None and self._plans.get(schedule, (None,))[0] != budgets:
            self._plans[schedule] = (budgets, make_plan(schedule, *budgets))
        self.plan = None if schedule is None else self._plans[schedule][1]

    def look_ahead(self, prefetch: Callable[[PagedStorage, list[Block]], bool]) -> None:
        """Offers what is soon to be read, soonest first. What is refused is offered again next time."""
        forecast = self._forecast
        if (
            self.plan is None
            or self.schedule is None
            or (now := forecast.position) < 0
            or not forecast.following
        ):
            return
        for position in range(max(self.prefetched_to, now) + 1, self.plan.horizon[now] + 1):
            for storage, blocks in forecast.storages_at(self.schedule, position, to_read=True):
                is_likely = forecast.uses_most_experts or not storage.backing.grain
                if is_likely and not prefetch(storage, blocks):
                    return
            self.prefetched_to = position

    def is_needed_soon(self, block: Block) -> bool:
        forecast = self._forecast
        if self.schedule is None or not forecast.following:
            return False
        use = self.schedule.next_use(block.role, forecast.position)
        return use is not None and use <= self._horizon()

    def should_write_back(self, block: Block) -> bool:
        if self.plan is None or not self._forecast.is_in_step:
            return False
        return block.role in self.plan.write_back.get(self._forecast.position, ())

    def _horizon(self) -> int:
        assert self.plan is not None
        return self.plan.horizon[max(self._forecast.position, 0)]


class UsesOfBlocks(Mapping[Any, Sequence[int]]):
    """A schedule as the containers want it: by block or frame, for those that are not yet born too."""

    def __init__(self, schedule: Schedule) -> None:
        self._uses = schedule.uses

    def __getitem__(self, unit: Block | Frame) -> Sequence[int]:
        if isinstance(unit, Block):
            return self._uses.get(unit.role, ())
        if len(unit.blocks) == 1:
            return self._uses.get(unit.blocks[0].role, ())
        return sorted(use for block in unit.blocks for use in self._uses.get(block.role, ()))

    def __iter__(self) -> Iterator[Block]:
        return iter(())

    def __len__(self) -> int:
        return 0
