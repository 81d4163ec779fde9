"""Runs an op on lists of tensors, such as an optimizer's, with only one row of them in memory at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged import elementwise
from torchspill.memory.paged.hits import MISS, is_in_place
from torchspill.memory.paged.op_facts import Call, OpFacts, tensors_in
from torchspill.memory.stateful.layout import Layout


class Lists:
    """``hit`` gives MISS, with nothing done, unless all of its paged operands are in place."""

    def __init__(self, cls: type[Tensor], kernel: Callable[[Call], Any], hit: Callable[[Call], Any]) -> None:
        self._cls = cls
        self._kernel = kernel
        self._hit = hit

    def run(self, call: Call) -> Any:
        lengths = {len(value) for _, value in call.arguments() if isinstance(value, list) and value}
        if len(lengths) != 1:
            return self._kernel(call)
        if _takes_the_slow_path_on_a_gpu(call):
            results = private.run_foreach_slowly(call.facts.op, call.args, call.kwargs)
        else:
            results = self._in_parts(call, lengths.pop())
        bump_versions(call.facts, call.args)
        return results if private.schema(call.facts.op).returns else None

    def _in_parts(self, call: Call, count: int) -> list[Tensor]:
        """Neighbours that are in place go together. A weight's gradient and state stay or move with it."""
        leaders = call.args[0] if type(call.args[0]) is list and call.args[0] else [None] * count
        results: list[Tensor] = []
        for stay, group in itertools.groupby(range(count), lambda row: is_in_place(leaders[row], self._cls)):
            rows = list(group)
            if stay and (part := self._hit(_rows_of(call, rows[0], rows[-1] + 1))) is not MISS:
                results += part or []
                continue
            for row in rows:
                try:
                    results += self._kernel(_rows_of(call, row, row + 1)) or []
                except TorchspillError as error:
                    if row and call.facts.written:
                        elementwise.note_half_done(error, call, f"its first {row} tensors")
                    raise
        return results


def bump_versions(facts: OpFacts, args: Sequence[Any]) -> None:
    """A list op's kernel does so only to the real tensors. What it writes is its first list."""
    if facts.needs_version_bump and facts.written:
        torch.autograd.graph.increment_version([tensor for tensor in args[0] if not tensor.is_inference()])


def _rows_of(call: Call, start: int, stop: int) -> Call:
    args = [
        value[start:stop] if type(value) is list or name == "scalars" else value
        for name, value in zip(call.facts.argument_names, call.args, strict=False)
    ]
    return Call(
        call.facts, args, {k: v[start:stop] if type(v) is list else v for k, v in call.kwargs.items()}
    )


def _takes_the_slow_path_on_a_gpu(call: Call) -> bool:
    """One odd tensor sends a whole list to slower kernels, which round differently."""
    lists = [value for _, value in call.arguments() if isinstance(value, list) and tensors_in(value)]
    if (
        not lists
        or lists[0][0].is_cpu
        or not call.facts.name.startswith("_foreach_")
        or call.facts.overwrites_self
    ):
        return False

    first = lists[0][0]
    return not all(
        tensor.dtype is first.dtype and tensor.device == first.device and _is_dense_like(tensor, row[0])
        for row in zip(*lists, strict=True)
        for tensor in row
    )


def _is_dense_like(tensor: Tensor, model: Tensor) -> bool:
    if tensor.shape != model.shape:
        return False
    if tensor.is_contiguous() and tensor.stride() == model.stride():
        return True
    strides = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    is_alike = all(size == 1 or ours == theirs for size, ours, theirs in strides)
    return is_alike and (not tensor.numel() or Layout.of(tensor).is_dense())
