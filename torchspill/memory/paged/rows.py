"""Says which rows of a table an op reads, so that the rest of a large one can stay on disk."""

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.op_facts import Call
from torchspill.memory.pager.leases import Span
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

_ROWS_AT_ONCE = 1 << 14


def spans_of_rows(call: Call, storage: PagedStorage, table: Layout) -> list[Span] | None:
    """For the op's first argument. None if that is to be fetched whole.

    A small one is, since rows that vary have each pass planned anew. So is one of which much is read, so that
    a BudgetError names a budget that does for any rows.
    """
    half = storage.pager.ram.limit // 2
    if storage.nbytes <= half or storage.on_gpu or not (table.shape and all(table.shape)):
        return None
    if not storage.blocks or (indices := _indices(call)) is None:
        return None
    start, stop = table._replace(shape=table.shape[1:], stride=table.stride[1:]).byte_range()
    pitch, lead = table.stride[0] * table.dtype.itemsize, storage.backing.lead
    blocks, size, wanted = storage.blocks, storage.blocks[0].size, set[int]()
    with private.without_dispatch():
        for rows in indices.reshape(-1).split(_ROWS_AT_ONCE):
            # One that is out of range is for the kernel to refuse.
            at = rows.long().clamp(0, table.shape[0] - 1) * pitch + lead
            first_and_last = (at + start) // size * len(blocks) + (at + stop - 1) // size
            for first, last in (divmod(pair, len(blocks)) for pair in first_and_last.unique().tolist()):
                wanted.update(range(first, last + 1))
            if len(wanted) * size > half:
                return None
    ranges = [blocks[index].byte_range for index in sorted(wanted or {0})]
    _, end = table.byte_range()  # An empty span there, so that the real storage reaches as far.
    return [(storage, *each, Mode.READ) for each in (*ranges, (end, end))]


def _indices(call: Call) -> Tensor | None:
    """Into the first dimension of the op's first argument. None if it may read any of that."""
    if call.facts.name == "embedding":
        indices = call.args[1]
    elif call.facts.name == "index_select" and call.args[1] in (0, -call.args[0].dim()):
        indices = call.args[2]
    else:
        return None
    is_at_hand = type(indices) is Tensor and indices.is_cpu and private.is_ordinary(indices)
    return indices if is_at_hand and indices.dtype in (torch.int32, torch.int64) else None
