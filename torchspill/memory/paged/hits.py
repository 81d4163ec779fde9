"""Runs an op whose paged operands are all in place. See Note [In place]."""

from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.op_facts import OpFacts, Route, tensors_in
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.stateful.storage import PagedStorage

MISS: Any = object()
_linear, _alias = (private.kernel_of(op.default) for op in (torch.ops.aten.linear, torch.ops.aten.alias))


def run(facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any], cls: type[Tensor]) -> Any:
    """The result, and the storage that it is to be paged beside, if any. Or MISS, with nothing done."""
    storages: list[PagedStorage] = []
    others: list[Tensor] = []
    reals = _reals(args, cls, storages, others)
    if reals is MISS or not storages:
        return MISS
    source = storages[0]
    if source.pager.gpu is not None and _crosses_devices(facts, args, kwargs):
        return MISS
    pages_results = facts.makes_results and not any(map(Tensor.dim, others))
    # A result may be twice as wide as its operands.
    result_bytes = 2 * sum([storage.backing.nbytes for storage in storages]) if pages_results else 0
    if not source.pager.note_hit(source.backing.device, result_bytes):
        return MISS
    try:
        result = facts.kernel(*reals, **kwargs)
    except torch.OutOfMemoryError:
        if not facts.repeatable or type(args[0]) is list:
            raise
        return MISS
    if facts.written:
        _note_writes(args, cls)
        result = None if result is None else args[0]
    return result, storages if pages_results else None


def _crosses_devices(facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Such a copy may have to block, and its result is for another device's count."""
    if facts.route is Route.CONVERT:
        return kwargs.get("device") not in (None, args[0].device)
    return facts.overwrites_self and len({tensor.device for tensor in tensors_in(args)}) > 1


def linear(args: tuple[Any, ...], cls: type[Tensor], saver: object) -> Any:
    """The commonest op, taken above autograd, so that its parts and their derivatives need no dispatch.

    What autograd saves of an alias can be paged later only by ``saver``, the pager whose hooks are in place.
    Checkpointing saves it for no longer than its own part of the backward pass.
    """
    if isinstance(args[0], cls):
        return NotImplemented
    reals, storage, has_graph = [args[0]], None, torch.is_grad_enabled()
    for value in args[1:]:
        if isinstance(value, cls):
            storage = private.own_storage(value).paged  # type: ignore[attr-defined]
            # Autocast casts a leaf once for all of its uses, and their gradients are summed in that type.
            if value.requires_grad and private.any_autocast():
                return NotImplemented
            if has_graph and storage.pager is not saver and not private.is_checkpointing():
                return NotImplemented
            if (value := view_of(value, storage) if has_graph else storage.real_for(value)) is None:
                return NotImplemented
        reals.append(value)
    if storage is None or not storage.pager.note_hit(storage.backing.device, 0):
        return NotImplemented
    try:
        return _linear(*reals)
    except torch.OutOfMemoryError:
        return NotImplemented


def is_in_place(tensor: object, cls: type[Tensor]) -> bool:
    return isinstance(tensor, cls) and storage_of(tensor).reals is not None


def view_of(wrapper: Tensor, storage: PagedStorage) -> Tensor | None:
    """An ordinary tensor that to autograd is a view of the wrapper, with its version. None on a miss."""
    if (real := storage.real_for(wrapper)) is None or real.is_inference():
        return None
    with private.without_dispatch():
        view = _alias(wrapper)
    private.set_data(view, real)
    return view  # type: ignore[no-any-return]


def _reals(values: Any, cls: type[Tensor], storages: list[PagedStorage], others: list[Tensor]) -> Any:
    reals = []
    for value in values:
        if isinstance(value, cls):
            storages.append(storage := private.own_storage(value).paged)  # type: ignore[attr-defined]
            if (value := storage.real_for(value)) is None:
                return MISS
        elif type(value) is list:
            if (value := _reals(value, cls, storages, others)) is MISS:
                return MISS
        elif isinstance(value, Tensor):
            others.append(value)
        reals.append(value)
    return reals


def _note_writes(args: tuple[Any, ...], cls: type[Tensor]) -> None:
    """Every op that can hit and writes, writes to its first argument."""
    targets = args[0] if type(args[0]) is list else args[:1]
    if isinstance(targets[-1], cls) and (last := storage_of(targets[-1])).label.kind is Kind.PARAMETER:
        last.pager.note_write(last)
