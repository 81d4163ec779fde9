"""Puts off elementwise ops until their operands are next wanted, so that an update needs no pass of its own.

Note [Deferred ops]
The deferred ops on a storage run in the order of their calls, and all of them run before anything else reads
or writes its bytes, or is given their address. So nothing can tell that they were late.

An op is held by the anchors of its operands, and so by their wrappers, and by later ops. It holds storages,
never wrappers. So there is no cycle, and an op that nobody could observe goes without running.
"""

import contextlib
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged import elementwise
from torchspill.memory.paged.circumstances import Circumstances
from torchspill.memory.paged.kernels import Operand, Paged
from torchspill.memory.paged.op_facts import Call, facts_of
from torchspill.memory.paged.trials import Trials
from torchspill.memory.pager.exclusion import note_progress
from torchspill.memory.stateful.blocks import Kind, Label, Mode
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage

# An optimizer takes about a dozen ops to update a tensor. A longer chain keeps too much alive.
_LONGEST_CHAIN = 32
_TRAINING_STATE = (Kind.GRADIENT, Kind.OPTIMIZER_STATE)
_STAND_INS = torch.empty(2, 0, device=private.CPU).unbind()


class DeferredOp:
    """``call`` has small stand-ins for its paged operands, and copies of its scalar ones."""

    def __init__(
        self, call: Call, operands: list[Operand], earlier: list["DeferredOp"], round: int, serial: int
    ) -> None:
        self.call = call
        self.operands = operands
        self.round = round
        self.serial = serial
        self.earlier = earlier
        self.depth: int = 1 + max([op.depth for op in earlier], default=0)
        self.done = False
        self.is_a_handover = False
        # Of a handover: the next op on its source.
        self.next: weakref.ref[DeferredOp] | None = None
        # Where the result goes, if the op cannot compute straight into it.
        self.result: Operand | None = None
        self._circumstances = Circumstances.now(operands[0].storage.device)
        self._ranges = deque(elementwise.slice_ranges(call, operands, math.prod(operands[0].layout.shape)))

    def storages(self) -> list[PagedStorage]:
        return [operand.storage for operand in (*self.operands, *([self.result] if self.result else []))]

    @property
    def awaits_the_host(self) -> bool:
        """Whether it needs nothing on the GPU, or what is there will be replaced first."""
        return self.is_a_handover or any(op.awaits_the_host for op in self.earlier if not op.done)

    def run(self) -> None:
        """After an error, it goes on from the slice that failed."""
        if self.is_a_handover and all(storage.is_out_of_reach() for storage in self.storages()):
            to, origin = self.storages()
            note_progress()
            to.pager.hand_over(origin, to, is_last_use=self._is_last_use_of(origin))
            self._ranges.clear()
        if self._zeroes_a_whole_storage():
            self.operands[0].storage.pager.clear(self.operands[0].storage)
            self._ranges.clear()
        with self._circumstances.restored():
            while self._ranges:
                note_progress()
                values = elementwise.run_slice(self.call, self.operands, *self._ranges[0])
                if self.result is not None:
                    target = Paged(self.result.storage, self.result.layout)
                    elementwise.fill(target, *self._ranges[0], _only_tensor(values))
                self._ranges.popleft()
        self.done = True
        self.operands, self.earlier, self.result = [], [], None

    def _is_last_use_of(self, source: PagedStorage) -> bool:
        if (following := None if self.next is None else self.next()) is None:
            return not source.has_wrappers()
        return following.is_a_handover and following.storages()[0] is source

    def scales_alike_on_the_cpu(self) -> bool:
        """A product of two numbers of one type is rounded the same everywhere."""
        if self.call.facts.name not in ("mul_", "_foreach_mul_") or len(self.operands) != 1:
            return False
        _, storage, layout, _ = self.operands[0]
        factor, now = self.call.args[1], Circumstances.now(storage.device)
        is_whole = layout.byte_range() == (0, storage.nbytes) and self._ranges[0][0] == 0
        is_alike = isinstance(factor, Tensor) and factor.dim() == 0 and factor.dtype is layout.dtype
        return (
            storage.on_gpu
            and is_whole
            and is_alike
            and not now.flushes_denormals
            and now.rounds_like(self._circumstances)
        )

    def _zeroes_a_whole_storage(self) -> bool:
        _, storage, layout, _ = self.operands[0]
        zeroes = self.call.facts.name in ("zero_", "_foreach_zero_")
        return zeroes and layout.byte_range() == (0, storage.nbytes) and storage.ordinary is None


class Deferrals:
    """One pager's. Callers hold its lock."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakValueDictionary[int, DeferredOp] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._round = 0
        self._stepped: set[int] = set()
        self._trials = Trials()
        self._results = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def begin_round(self) -> None:
        """Ops are not piled on those of an earlier round, which would keep its gradients alive."""
        self._round += 1
        self._results = itertools.count()
        self._stepped.clear()

    def note_step(self, optimizer_id: int) -> None:
        """A loop that steps without calling the model has no passes to end its rounds."""
        if optimizer_id in self._stepped:
            self.begin_round()
        self._stepped.add(optimizer_id)

    # --- Putting off ---

    def defer(self, call: Call, operands: Sequence[Operand], wrap: Callable[..., Tensor]) -> tuple[bool, Any]:
        """Whether the op was deferred, and if so what it returns. All operands are paged or scalars."""
        if not (_is_worth_deferring(call, operands) and _can_be_deferred(call, operands)):
            return False, None
        if (trial := self._trials.of(call, operands)) is None:
            return False, None  # So that bad arguments raise at the call, in the kernel's own words.
        stand_ins, sample = trial
        by_id = {id(o.wrapper): stand_in for o, stand_in in zip(operands, stand_ins, strict=True)}
        later = call.with_tensors(lambda t: by_id[id(t)] if id(t) in by_id else t.clone())
        held = [
            Operand(by_id[id(wrapper)], storage, layout, mode) for wrapper, storage, layout, mode in operands
        ]
        if call.facts.written:
            self._add(later, held)
            return True, elementwise.written_result(call)

        layout = operands[0].layout._replace(dtype=_only_tensor(sample).dtype, offset=0)
        _, nbytes = layout.byte_range()
        # A small result would keep its larger sources alive.
        if nbytes < max(SMALLEST_PAGED_BYTES, *(operand.storage.nbytes // 2 for operand in operands)):
            return False, None
        source = operands[0].storage
        if _only_tensor(sample).device != source.device:
            return False, None
        # It outlives its pass, so its order of birth there would not name it.
        label = Label(Kind.TEMPORARY, source.label.name, ("deferred", next(self._results)))
        if (created := source.pager.create_in_blocks(nbytes, label, 0, source.device)) is None:
            return False, None
        result = Operand(_only_tensor(sample), created, layout, Mode.OVERWRITE)
        wrapper = wrap(result.storage, layout)
        if call.facts.into is not None:
            into = Call(facts_of(call.facts.into), later.args, {**later.kwargs, "out": result.wrapper})
            self._add(into, [*held, result])
        else:
            self._add(later, held, result)
        return True, [wrapper] if isinstance(sample, list) else wrapper

    def hand_over(self, target: Operand, source: Operand) -> None:
        """Copies a whole storage between the CPU and a GPU, now or later. The caller has both wrappers."""
        pager = source.storage.pager
        if pager.in_forward or private.in_backward() or not pager.is_spilling():
            self.catch_up([source.storage, target.storage])
            pager.hand_over(source.storage, target.storage)
            return
        scalings = self._take_back_scalings(source.storage)
        if source.storage.last_deferred() is None:
            with contextlib.suppress(TorchspillError):  # Nothing depends on it yet.
                pager.handover.start(source.storage)
        to, origin = _STAND_INS
        call = Call(facts_of(torch.ops.aten.copy_.default), _STAND_INS, {})
        self._add(call, [target._replace(wrapper=to), source._replace(wrapper=origin)]).is_a_handover = True
        for call, (operand,) in scalings:
            self._add(call, [operand])
            on_host = call.with_tensors(lambda tensor: tensor if tensor.dim() else tensor.cpu())
            self._add(on_host, [operand._replace(storage=target.storage)])

    def _take_back_scalings(self, storage: PagedStorage) -> list[tuple[Call, list[Operand]]]:
        """Clipping's. Run on the GPU, it would take each gradient there and back once more."""
        taken, anchor = [], storage.anchor()
        while anchor and (op := storage.last_deferred()) is not None and op.scales_alike_on_the_cpu():
            taken.append((op.call, op.operands))
            anchor.last, op.done = next(iter(op.earlier), None), True
            del self._waiting[op.serial]
        return taken[::-1]

    def _add(self, call: Call, operands: list[Operand], result: Operand | None = None) -> DeferredOp:
        storages = [operand.storage for operand in operands]
        earlier = _last_ops(storages)
        if overdue := [op for op in earlier if op.round != self._round or op.depth >= _LONGEST_CHAIN]:
            self._run(overdue)
            earlier = _last_ops(storages)
        op = DeferredOp(call, operands, list(dict.fromkeys(earlier)), self._round, next(self._serials))
        op.result = result
        self._waiting[op.serial] = op
        for storage in op.storages():
            anchor = storage.anchor()
            assert anchor is not None  # The caller has a wrapper.
            if (last := storage.last_deferred()) and last.is_a_handover and last.storages()[1] is storage:
                last.next = weakref.ref(op)
            anchor.last = op
        for operand in operands:
            if operand.mode is not Mode.READ:
                operand.storage.backing.norms = None
        return op

    # --- Catching up ---

    def catch_up(
        self, storages: Iterable[PagedStorage], before_each: Callable[[DeferredOp], None] | None = None
    ) -> None:
        """Runs every op that is waiting on these storages."""
        if ops := _last_ops(storages):
            self._run(ops, before_each)

    def run_overdue(self) -> None:
        """Runs what a forward pass had no use for, so that the old gradients go before the new ones come."""
        oldest = next(iter(self._waiting.values()), None) if self._waiting else None
        if oldest is not None and oldest.round != self._round:
            del oldest
            self._run([op for op in self._waiting.values() if op.round != self._round])

    def _run(self, ops: list[DeferredOp], before_each: Callable[[DeferredOp], None] | None = None) -> None:
        due: dict[int, DeferredOp] = {}
        while ops:
            op = ops.pop()
            if not op.done and op.serial not in due:
                due[op.serial] = op
                ops += op.earlier
        queue = deque(due[serial] for serial in sorted(due))
        while queue:
            op = queue.popleft()
            if op.done:
                continue
            if before_each is not None:
                before_each(op)
            pager, storages = op.operands[0].storage.pager, op.storages()
            op.run()
            del self._waiting[op.serial]
            # What needs nothing more, such as zeroing a gradient, is cheapest now.
            queue.extendleft(
                following
                for following in _last_ops(storages)
                if len(following.storages()) == 1 and all(other.done for other in following.earlier)
            )
            del storages
            pager.tidy()


def _last_ops(storages: Iterable[PagedStorage]) -> list[DeferredOp]:
    return [op for storage in storages if (op := storage.last_deferred()) is not None]


def _only_tensor(result: Any) -> Tensor:
    return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]


def _is_worth_deferring(call: Call, operands: Sequence[Operand]) -> bool:
    """Forward and backward passes need their results at once. So this is for what comes between them."""
    if not call.facts.elementwise or call.facts.name == "equal":
        return False
    pager = operands[0].storage.pager
    if pager.in_forward or private.in_backward() or not pager.is_spilling():
        return False
    waiting = False
    for _, storage, _, _ in operands:
        if storage.last_deferred() is not None:
            waiting = True
        elif storage.label.kind is Kind.TEMPORARY and storage.is_at_hand():
            return False  # It would have to go to the disk and come back.
    return (
        waiting or bool(call.facts.written) or any(o.storage.label.kind in _TRAINING_STATE for o in operands)
    )


def _can_be_deferred(call: Call, operands: Sequence[Operand]) -> bool:
    pager, device = operands[0].storage.pager, operands[0].storage.device
    for _, storage, layout, _ in operands:
        # Only integer kernels have errors that depend on the values.
        if not (layout.dtype.is_floating_point and math.prod(layout.shape) > 1):
            return False
        if storage.pager is not pager or storage.backing.device != device:
            return False
        if not storage.is_out_of_reach():
            return False
    paged = {id(operand.wrapper) for operand in operands}
    # Fused Adagrad declares its step counts written, and only reads them.
    for name, tensor in call.tensors():
        if id(tensor) not in paged and name in call.facts.written and name != "state_steps":
            return False
    return elementwise.lines_up(call, operands)
