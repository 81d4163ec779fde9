"""Tries an op on two-element stand-ins before it is deferred: once for all the calls that are alike."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchspill.memory.paged.kernels import Operand
from torchspill.memory.paged.op_facts import Call

_MOST_KEPT = 64


class Trial(NamedTuple):
    """A stand-in for each paged operand, and what the op returned."""

    stand_ins: list[Tensor]
    result: Any


class Trials:
    def __init__(self) -> None:
        self._passed: dict[Hashable, Trial] = {}

    def of(self, call: Call, operands: Sequence[Operand]) -> Trial | None:
        """None if the op raises."""
        places = {id(operand.wrapper): place for place, operand in enumerate(operands)}
        key = call.facts, tuple(call.kwargs), _described((*call.args, *call.kwargs.values()), places)
        if (trial := self._passed.get(key)) is None:
            if len(self._passed) >= _MOST_KEPT:
                self._passed.clear()
            try:
                trial = self._passed[key] = _try(call, operands, places)
            except Exception:
                return None
        return trial


def _described(values: Sequence[Any], places: dict[int, int]) -> tuple[Any, ...]:
    """With their types, as 1 and 1.0 are equal."""
    return tuple(
        [
            _described(value, places)
            if type(value) is list
            else (value.dtype, value.device, places.get(id(value)))
            if isinstance(value, Tensor)
            else (type(value), value)
            for value in values
        ]
    )


def _try(call: Call, operands: Sequence[Operand], places: dict[int, int]) -> Trial:
    stand_ins = [torch.ones(2, dtype=o.layout.dtype, device=o.storage.device) for o in operands]
    tried = call.with_tensors(lambda t: stand_ins[places[id(t)]] if id(t) in places else t.clone())
    return Trial(stand_ins, tried.run())
