"""Takes the norm of a gradient while it is still in memory, so that clipping need not read it back.

The norm that was asked of a gradient in one step is taken in the next, after as many writes, by the same
kernel. It is given out only if the same call comes and nothing has touched the gradient since.
"""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchspill.errors import TorchspillError
from torchspill.memory.paged import kernels
from torchspill.memory.paged.circumstances import Circumstances
from torchspill.memory.paged.kernels import Operand
from torchspill.memory.paged.op_facts import Call, OpFacts, map_tensors
from torchspill.memory.stateful.blocks import Kind, Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

_QUESTIONS_KEPT = 4


class _Question(NamedTuple):
    """A call, without its gradient."""

    facts: OpFacts
    layout: Layout
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Answer(NamedTuple):
    question: _Question
    circumstances: Circumstances
    value: Any


@dataclass(slots=True)
class _Habit:
    """``writes`` counts from the last question. ``due`` is how many came before that one."""

    writes: int = 0
    due: int = 1
    asked: list[tuple[_Question, Circumstances]] = field(default_factory=list)


class Norms:
    """One pager's. Callers hold its lock."""

    def __init__(self) -> None:
        self._habits: dict[Hashable, _Habit] = {}

    def ask(self, call: Call, operands: Sequence[Operand]) -> Any:
        """The result of a norm op, if it has been taken already. Otherwise None."""
        _, storage, layout, _ = operands[0]
        if storage.label.kind is not Kind.GRADIENT or len(call.tensors()) != 1:
            return None
        question, now = (
            _Question(call.facts, layout, call.args[1:], call.kwargs),
            Circumstances.now(storage.device),
        )
        habit = self._habits.setdefault(storage.label.role, _Habit())
        if habit.writes:
            habit.due, habit.writes, habit.asked = habit.writes, 0, []
        if len(habit.asked) < _QUESTIONS_KEPT and all(question != other for other, _ in habit.asked):
            habit.asked.append((question, now))
        for answer in storage.backing.norms or ():
            if answer.question == question and answer.circumstances.rounds_like(now):
                return map_tensors(Tensor.clone, answer.value) if storage.is_out_of_reach() else None
        return None

    def after_write(self, storage: PagedStorage) -> list[Any] | None:
        """The norms to keep with the storage. Nothing else may be able to change its values."""
        if storage.label.kind is not Kind.GRADIENT:
            return None
        habit = self._habits.setdefault(storage.label.role, _Habit())
        habit.writes += 1
        if habit.writes != habit.due or not storage.pager.is_spilling() or storage.last_deferred():
            return None
        answers = []
        for question, circumstances in habit.asked:
            if question.layout.byte_range()[1] <= storage.nbytes:
                # If there is no room now, the question itself will say so.
                with contextlib.suppress(TorchspillError), circumstances._replace(stream=None).restored():
                    answers.append(_answer(question, storage))
        return [answer for answer in answers if answer is not None]


def _answer(question: _Question, storage: PagedStorage) -> _Answer | None:
    facts, layout, args, kwargs = question
    shell = storage.shell(layout)
    first = [shell] if facts.name.startswith("_foreach_") else shell
    try:
        value = kernels.run_whole(
            Call(facts, (first, *args), kwargs), [Operand(shell, storage, layout, Mode.READ)]
        )
    except (RuntimeError, IndexError):  # The question was a bad one, and raised when it was asked.
        return None
    is_scalar = (value[0] if isinstance(value, list) else value).numel() == 1
    return _Answer(question, Circumstances.now(storage.device), value) if is_scalar else None
