"""Multiplies by a stack of experts with only the routed ones in memory, and only some of those at a time."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.kernels import Operand, Pinned, run_on_real_bytes, run_whole
from torchspill.memory.paged.op_facts import Call
from torchspill.memory.pager.leases import Span
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import ALIGNMENT

# Two such parts are read ahead while a third computes. A GPU has fewer calls, as each makes the host wait.
_PARTS_IN_RAM, _PARTS_ON_A_GPU = 8, 2


def multiply(call: Call, operands: Sequence[Operand]) -> Any:
    """The op takes rows, the stack, and the row at which each expert's run ends."""
    stack = operands[0]
    if len(operands) > 1 or not _is_routed(call, stack):
        return run_whole(call, operands)
    (rows, _, offsets, *_), storage, count = call.args, stack.storage, stack.layout.shape[0]
    room = storage.pager.limit_on(storage.device) // (_PARTS_ON_A_GPU if storage.on_gpu else _PARTS_IN_RAM)
    parts = math.ceil(stack.wrapper.nbytes / room)
    if storage.on_gpu and parts == 1 and 2 * len(rows) > count:
        return run_whole(call, operands)  # Most are routed, so the host need not wait to hear which.
    ends = offsets.tolist()
    starts = [0, *ends[:-1]]
    routed = [expert for expert in range(count) if starts[expert] < ends[expert]]
    if ends != sorted(ends) or ends[0] < 0 or ends[-1] > len(rows):
        return run_whole(call, operands)
    if parts == 1 or not routed:
        return _run(call, stack, routed)

    result: Tensor | None = None
    for _, group in itertools.groupby(routed, lambda expert: expert * parts // count):
        experts = list(group)
        start, stop, last = starts[experts[0]], ends[experts[-1]], experts[-1] + 1
        # A few earlier rows may be computed again, so that the others are aligned as in the whole result.
        pitch = 0 if result is None else result.stride(0) * result.itemsize
        early = start - start % (ALIGNMENT // math.gcd(ALIGNMENT, pitch))
        first = bisect.bisect_right(ends, early)
        layout = stack.layout._replace(
            shape=(last - first, *stack.layout.shape[1:]),
            offset=stack.layout.offset + first * stack.layout.stride[0],
        )
        part = Operand(storage.shell(layout), storage, layout, Mode.READ)
        arguments = rows[early:stop], part.wrapper, offsets[first:last] - early, *call.args[3:]
        used = [expert - first for expert in routed if first <= expert < last]
        values = _run(Call(call.facts, arguments, call.kwargs), part, used)
        if result is None:
            result = values.new_empty_strided((len(rows), values.shape[1]), values.stride())
            result[ends[-1] :] = 0
        result[start:stop] = values[start - early :]
    return result


def multiply_nothing(call: Call, operands: Sequence[Operand]) -> Any:
    """Some models call each expert, even with no rows."""
    unread = {
        id(o.wrapper): torch.empty((), dtype=o.layout.dtype, device=o.storage.device).expand(o.layout.shape)
        for o in operands
    }
    return call.replacing(unread).run()


def _is_routed(call: Call, stack: Operand) -> bool:
    if len(call.args) < 3 or stack.wrapper is not call.args[1] or not stack.storage.is_out_of_reach():
        return False
    rows, _, offsets, *rest = call.args
    return (
        (rows.dim(), stack.wrapper.dim()) == (2, 3)
        and stack.wrapper.numel() > 0
        and rows.stride(1) == 1
        and type(offsets) is Tensor
        and private.is_ordinary(offsets)
        and (offsets.shape, offsets.dtype) == (stack.layout.shape[:1], torch.int32)
        and not any(isinstance(each, Tensor) for each in (*rest, *call.kwargs.values()))
    )


def _run(call: Call, stack: Operand, routed: list[int]) -> Tensor:
    """The kernel has the whole stack's addresses, and reads nothing of an expert with no rows."""
    _, storage, layout, _ = stack
    start, stop = Layout(layout.dtype, layout.shape[1:], layout.stride[1:], layout.offset).byte_range()
    pitch, (_, end) = layout.stride[0] * layout.dtype.itemsize, layout.byte_range()
    spans: list[Span] = [(storage, start + e * pitch, stop + e * pitch, Mode.READ) for e in routed or [0]]
    with Pinned(call.facts.name, [*spans, (storage, end, end, Mode.READ)]) as pinned:
        return run_on_real_bytes(call, [stack], pinned)  # type: ignore[no-any-return]
