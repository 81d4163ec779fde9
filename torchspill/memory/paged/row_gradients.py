"""Gives a large table its gradient row by row. torch would make all of it at once, outside the budget.

The op runs on a small table of the rows that it names, and that table's gradient is spread over a paged one.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.op_facts import Call, facts_of
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.quant.pieces import ordinary_copy

_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.embedding_bag.padding_idx, _aten.index_select.default)


def handlers() -> Iterator[tuple[private.Op, Callable[..., Any]]]:
    return ((op, functools.partial(_look_up, op)) for op in _LOOKUPS)


def _look_up(op: private.Op, is_plain: bool, args: Any, kwargs: Any) -> Any:
    table = args[0]
    if not (is_plain and isinstance(table, PagedTensor) and table.requires_grad and _is_large(table)):
        return NotImplemented
    arguments = dict(Call(facts_of(op), args, kwargs).arguments())
    name, padding = "index" if "index" in arguments else "indices", arguments.get("padding_idx")
    indices = arguments[name]
    if arguments.get("sparse") or arguments.get("dim", 0) != 0 or not _names_rows_of(table, indices):
        return NotImplemented
    rows, places = indices.unique(return_inverse=True)
    arguments[next(iter(arguments))], arguments[name] = (
        _Rows.apply(table, rows.long()),
        places.to(indices.dtype),
    )
    if padding is not None and padding != -1:
        found = (rows == padding).nonzero()
        arguments["padding_idx"] = int(found) if len(found) else -1 if op is _aten.embedding.default else None
    return op(**arguments)


def _is_large(table: Tensor) -> bool:
    storage = storage_of(table)
    if not (torch.is_grad_enabled() and storage.blocks and table.dim() and table.is_contiguous()):
        return False
    # On a GPU the host has to wait for the indices, so it is done only where there is no other way.
    return not storage.pager.has_room_for(table.nbytes // (2 if storage.on_gpu else 1), storage.device)


def _names_rows_of(table: Tensor, indices: Tensor) -> bool:
    """Whatever does not is for torch to refuse."""
    if not (private.is_ordinary(indices) and indices.dtype in (torch.int32, torch.int64) and indices.numel()):
        return False
    lowest, highest = map(int, indices.aminmax())
    return indices.device == table.device and lowest >= 0 and highest < len(table)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows = table.detach(), rows
        found = ctx.table.index_select(0, rows)
        return found if private.is_ordinary(found) else ordinary_copy(found)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        table, rows = ctx.table, ctx.rows
        if torch.is_grad_enabled() or not private.is_ordinary(grad):  # For second or batched derivatives.
            return grad.new_zeros(table.shape).index_copy(0, rows, grad), None
        whole, listed, first = torch.zeros_like(table), rows.tolist(), 0
        step = max(storage_of(table).pager.block_bytes // table[0].nbytes, 1)
        while first < len(listed):
            start = listed[first] - listed[first] % step
            last = bisect.bisect_left(listed, start + step, first)
            whole[start : start + step].index_copy_(0, rows[first:last] - start, grad[first:last])
            first = last
        return whole, None
