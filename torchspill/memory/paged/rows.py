"""Looks rows up in a table by reading only those, so that the rest can stay on disk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill._sizes import KIB, MIB
from torchspill.memory.paged.kernels import Operand, run_kernel, run_whole
from torchspill.memory.paged.op_facts import Call
from torchspill.memory.stateful.storage import PagedStorage

# Reading this much more costs less than another read.
_GAP = 16 * KIB
_LONGEST_RUN = 2 * MIB


def look_up(call: Call, operands: Sequence[Operand]) -> Any:
    """Runs the op on a small table of the rows that it names, or else on the whole."""
    table, indices = operands[0], _indices(call)
    if len(operands) > 1 or table.wrapper is not call.args[0] or indices is None:
        return run_whole(call, operands)
    storage, count = table.storage, table.layout.shape[0]
    start, stop = table.layout.byte_range()
    is_too_large = 2 * (stop - start) > storage.pager.limit_on(storage.device)
    if not storage.is_out_of_reach() or not (is_too_large or _may_gain(table, indices)):
        return run_whole(call, operands)
    lowest, highest = map(int, indices.aminmax()) if indices.numel() else (0, 0)
    if highest >= count or lowest < (-count if call.facts.name == "index" else 0):
        one_value = torch.zeros((), dtype=table.layout.dtype, device=storage.device)
        return call.replacing({id(table.wrapper): one_value.expand(table.layout.shape)}).run()  # It raises.
    rows, places = (indices % count if lowest < 0 else indices).unique(return_inverse=True)
    runs, pitch = _runs_of(rows.tolist(), table), table.layout.stride[0] * table.layout.dtype.itemsize
    nbytes = pitch * sum(run[-1] + 1 - run[0] for run in runs)
    if not is_too_large and (2 * nbytes > stop - start or _has_earned_its_room(storage, len(runs), nbytes)):
        return run_whole(call, operands)
    stand_ins = {id(table.wrapper): _read(table, runs), id(indices): torch.empty_like(indices).copy_(places)}
    return run_kernel(call.replacing(stand_ins), operands)


def _may_gain(table: Operand, indices: Tensor) -> bool:
    storage, is_a_stack = table.storage, bool(table.storage.backing.grain)
    if storage.on_gpu:  # The host would have to wait for the indices.
        return is_a_stack and 2 * indices.numel() <= table.layout.shape[0]
    # The update of a table that is trained brings all of it in anyway.
    is_wanted_whole = table.wrapper.requires_grad and torch.is_grad_enabled() and not is_a_stack
    return storage.backing.blocks_in_memory < len(storage.blocks) and not is_wanted_whole


def _has_earned_its_room(storage: PagedStorage, reads: int, nbytes: int) -> bool:
    """Where everything fits, a table is read whole once its lookups have cost as much."""
    if storage.backing.grain or not storage.pager.in_place[storage.device].has_everything:
        return False
    spent, storage.backing.looked_up = (
        storage.backing.looked_up,
        storage.backing.looked_up + nbytes + reads * _GAP,
    )
    return spent > storage.nbytes


def _runs_of(rows: list[int], table: Operand) -> list[list[int]]:
    """Rows that are read together."""
    pitch, runs = table.layout.stride[0] * table.layout.dtype.itemsize, list[list[int]]()
    for row in rows:
        if runs and (row - runs[-1][-1] - 1) * pitch < _GAP and (row - runs[-1][0]) * pitch < _LONGEST_RUN:
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs


def _read(table: Operand, runs: list[list[int]]) -> Tensor:
    _, storage, layout, _ = table
    pager, inner = storage.pager, layout.shape[1:]
    # An expert is worth keeping in memory, and a checksum is of a whole block.
    is_checked = pager.ram.disk.has_checksums and storage.backing.disk is not None
    read = pager.read if storage.backing.grain or is_checked else pager.copy_out
    found = torch.empty((sum(map(len, runs)), *inner), dtype=layout.dtype, device=storage.device)
    for run, target in zip(runs, found.split([len(run) for run in runs]), strict=False):
        first, length = run[0], run[-1] + 1 - run[0]
        part = layout._replace(shape=(length, *inner), offset=layout.offset + first * layout.stride[0])
        values = part._replace(offset=0).over(read(storage, *part.byte_range()))
        target.copy_(values if length == len(run) else values[[row - first for row in run]])
    return found


def _indices(call: Call) -> Tensor | None:
    """Into the first dimension of the op's first argument. None if it may read any of that."""
    name, table = call.facts.name, call.args[0]
    if not (table.dim() and table.numel()) or table.is_conj() or table.is_neg():
        return None
    if sum(
        (size - 1) * step for size, step in zip(table.shape[1:], table.stride()[1:], strict=True)
    ) >= table.stride(0):
        return None  # Its rows lie among one another.
    if name == "embedding":
        indices = call.args[1]
    elif name == "index_select" and call.args[1] in (0, -table.dim()):
        indices = call.args[2]
    elif name == "index" and len(call.args[1]) == 1 and table.is_contiguous():  # Its result's strides follow.
        indices = call.args[1][0]
    else:
        return None
    is_at_hand = type(indices) is Tensor and private.is_ordinary(indices)
    return indices if is_at_hand and indices.dtype in (torch.int32, torch.int64) else None
