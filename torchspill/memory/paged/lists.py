"""Runs an op on lists of tensors, such as an optimizer's, with only one of each in memory at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged import elementwise
from torchspill.memory.paged.op_facts import Call, tensors_in
from torchspill.memory.stateful.layout import Layout


def run_list(call: Call, run: Callable[[Call], Any]) -> Any:
    lengths = {len(value) for _, value in call.arguments() if isinstance(value, list) and value}
    if len(lengths) != 1:
        return run(call)
    if _takes_the_slow_path_on_a_gpu(call):
        results = private.run_foreach_slowly(call.facts.op, call.args, call.kwargs)
    else:
        results = _one_by_one(call, lengths.pop(), run)
    if call.facts.needs_version_bump:
        written = [t for name, t in call.tensors() if name in call.facts.written and not t.is_inference()]
        torch.autograd.graph.increment_version(written)
    return results if private.schema(call.facts.op).returns else None


def _one_by_one(call: Call, count: int, run: Callable[[Call], Any]) -> list[Tensor]:
    results: list[Tensor] = []
    for index in range(count):

        def pick(name: str, value: Any, index: int = index) -> Any:
            return value[index : index + 1] if isinstance(value, list) or name == "scalars" else value

        try:
            results += run(call.with_arguments(pick)) or []
        except TorchspillError as error:
            if index and call.facts.written:
                elementwise.note_half_done(error, call, f"its first {index} tensors")
            raise
    return results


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

    def spacing(tensor: Tensor) -> list[tuple[int, int]]:
        return [
            (size, 0 if size == 1 else at) for size, at in zip(tensor.shape, tensor.stride(), strict=True)
        ]

    first = lists[0][0]
    return not all(
        (tensor.dtype, tensor.device) == (first.dtype, first.device)
        and spacing(tensor) == spacing(row[0])
        and (not tensor.numel() or Layout.of(tensor).is_dense())
        for row in zip(*lists, strict=True)
        for tensor in row
    )
