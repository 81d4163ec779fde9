"""Casts, reorders and joins weights that are still only in their files, by composing their sources.

That is all that loading and sharding do to a weight, so they read and write nothing. See Note [Sources].
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill._sizes import KIB, MIB
from torchspill.memory.paged.kernels import Paged
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.op_facts import Call
from torchspill.memory.pager.pager import grain_for
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout, contiguous_strides
from torchspill.memory.stateful.storage import ALIGNMENT, SMALLEST_PAGED_BYTES, PagedStorage
from torchspill.memory.tiers.sources import Converted, Joined, Source, Zeros

# Each run of a joined source is a read of its own.
_MOST_SHORT_RUNS, _SHORT_RUN = 1024, 64 * KIB
_LARGEST_UNIT = 16 * MIB
# A loop that keeps assigning to a weight would make its source deeper each time.
_DEEPEST = 32


def run(call: Call, cls: type[Tensor]) -> Paged | Tensor | None:
    """None, with nothing done, if the op has to be run."""
    name = call.facts.name
    parts = call.args[0] if name in ("cat", "stack") else [call.args[1] if name == "copy_" else call.args[0]]
    if not all(isinstance(part, cls) and storage_of(part).backing.source is not None for part in parts):
        return None
    pager = storage_of(parts[0]).pager
    # What a pass makes is used at once, and its operands again in the next pass.
    if (
        pager.in_forward
        or private.in_backward()
        or any(storage_of(part).pager is not pager for part in parts)
    ):
        return None
    with pager.exclusive():
        if not all(map(is_as_loaded, parts)):
            return None
        if name == "copy_":
            return _copy(call.args[0], parts[0], cls)
        if name in ("cat", "stack"):
            return _join(call, parts, pager)
        return _convert(parts[0], call.kwargs, pager)


def is_as_loaded(tensor: Tensor) -> bool:
    """Whether it has the values of its source or, with none, has never been used."""
    storage = storage_of(tensor)
    if storage.last_deferred() is not None or not storage.is_out_of_reach():
        return False
    return storage.backing.is_unused or all(
        block.copy == (storage.backing.source, block.start)
        and not (block.dirty or (block.transfer is not None and block.transfer.is_write))
        for block in storage.blocks
    )


def create(pager: Lender, source: Source, layout: Layout, name: str, alignment: int | None = None) -> Paged:
    """By default it is aligned as a new tensor is. No kernel rounds by the address of bytes."""
    grain = grain_for(layout.shape, source.nbytes, pager.block_bytes)
    storage = pager.create_unused(source.nbytes, Label(Kind.TEMPORARY, name), grain)
    pager.give_source(storage, source, alignment or _alignment_for(layout.dtype))
    return Paged(storage, layout)


def _alignment_for(dtype: torch.dtype) -> int:
    return 16 if dtype is torch.uint8 else ALIGNMENT


def contiguous(dtype: torch.dtype, shape: Any) -> Layout:
    return Layout(dtype, tuple(shape), contiguous_strides(shape), 0)


def _convert(tensor: Tensor, options: dict[str, Any], pager: Lender) -> Paged | None:
    dtype, memory_format = options.get("dtype") or tensor.dtype, options.get("memory_format")
    if (
        options.get("device") not in (None, private.CPU)
        or options.get("layout") not in (None, torch.strided)
        or options.get("pin_memory")
        or memory_format not in (None, torch.preserve_format, torch.contiguous_format)
        or tensor.numel() * dtype.itemsize < SMALLEST_PAGED_BYTES
    ):
        return None
    layout, result = Layout.of(tensor), contiguous(dtype, tensor.shape)
    if memory_format is not torch.contiguous_format:
        result = Layout.of(torch.empty_like(_on_meta(layout), dtype=dtype))
        layout = _in_the_order_of(result, layout)
    source = source_of(tensor, dtype, layout)
    return None if source is None else create(pager, source, result, storage_of(tensor).label.name)


def _join(call: Call, parts: list[Tensor], pager: Lender) -> Paged | None:
    dim, first = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", 0), parts[0]
    rank = first.dim() + (call.facts.name == "stack")
    if not -rank <= dim < rank or sum(part.nbytes for part in parts) < SMALLEST_PAGED_BYTES:
        return None
    dim %= rank
    shapes = [[*p.shape[:dim], 1, *p.shape[dim:]] if rank > first.dim() else [*p.shape] for p in parts]
    before, after = shapes[0][:dim], shapes[0][dim + 1 :]
    if any(
        (part.dtype, len(shape), shape[:dim], shape[dim + 1 :]) != (first.dtype, rank, before, after)
        or (rank > 3 and not part.is_contiguous())  # The result may be channels-last.
        for part, shape in zip(parts, shapes, strict=True)
    ):
        return None
    rows = math.prod(before)
    if rows > _MOST_SHORT_RUNS and min(part.nbytes for part in parts) < rows * _SHORT_RUN:
        return None
    sources = [source for part in parts if (source := source_of(part, first.dtype)) is not None]
    if len(sources) < len(parts):
        return None
    layout = contiguous(first.dtype, [*before, sum(shape[dim] for shape in shapes), *after])
    return create(pager, Joined(sources, rows), layout, storage_of(first).label.name)


def _copy(target: Tensor, values: Tensor, cls: type[Tensor]) -> Tensor | None:
    if not isinstance(target, cls):
        return _copy_out(target, values)
    storage, layout = storage_of(target), Layout.of(target)
    is_replaced = _is_all_of_a_weight(layout, storage)
    is_unused = storage.backing.is_unused and is_as_loaded(target)
    if not (storage.pager is storage_of(values).pager and (is_unused or is_replaced) and layout.is_dense()):
        return None
    if target.shape != values.shape or layout.conj or layout.neg or storage is storage_of(values):
        return None
    if (source := source_of(values, target.dtype, _in_the_order_of(layout, Layout.of(values)))) is None:
        return None
    region, (start, stop) = storage.backing.source, layout.byte_range()
    if region is not None and region.lead % _alignment_for(target.dtype):
        return None
    old = Zeros(storage.nbytes) if region is None else region.source
    if old.depth >= _DEEPEST:
        return None
    whole = Joined([old.part(0, start), source, old.part(stop, old.nbytes)])
    storage.pager.give_source(storage, source if is_replaced else whole, _alignment_for(target.dtype))
    if is_replaced:
        storage.pager.note_write(storage)
    return target


def _is_all_of_a_weight(layout: Layout, storage: PagedStorage) -> bool:
    """As when a model is built with values of its own, and then loads its state."""
    backing = storage.backing
    if (
        backing.label.kind is not Kind.PARAMETER
        or backing.on_gpu
        or backing.window
        or backing.lead % ALIGNMENT
    ):
        return False
    return (
        layout.byte_range() == (0, storage.nbytes)
        and storage.is_out_of_reach()
        and not storage.last_deferred()
    )


def _copy_out(target: Tensor, values: Tensor) -> Tensor | None:
    """Quantizing and saving read a piece once, so its block is not brought in."""
    storage, layout = storage_of(values), Layout.of(values)
    start, stop = layout.byte_range()
    if not (storage.backing.is_unused and private.is_ordinary(target)) or not 0 < stop - start <= min(
        2 * values.nbytes, _LARGEST_UNIT
    ):
        return None
    return target.copy_(layout._replace(offset=0).over(storage.pager.copy_out(storage, start, stop)))


def _on_meta(layout: Layout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")


def _in_the_order_of(model: Layout, layout: Layout) -> Layout:
    """With its dimensions ordered as the model's are in memory."""
    order = sorted(range(len(model.shape)), key=lambda dim: -model.stride[dim])
    return layout._replace(
        shape=tuple(layout.shape[dim] for dim in order), stride=tuple(layout.stride[dim] for dim in order)
    )


def source_of(tensor: Tensor, dtype: torch.dtype, layout: Layout | None = None) -> Source | None:
    """Of a loaded tensor's values, row by row, in this dtype. None if reading a part would take much."""
    storage, layout = storage_of(tensor), layout or Layout.of(tensor)
    region, held = storage.backing.source, layout.dtype
    is_cast = dtype is not held
    if region is None or region.source.depth >= _DEEPEST or layout.conj or layout.neg or not tensor.numel():
        return None
    if is_cast and not (dtype.is_floating_point and held.is_floating_point):
        return None
    pitch, shape, stride = _units_of(layout)
    source = region.source.part(*layout.byte_range())
    if not shape and pitch == 1 and not is_cast:
        return source
    source_unit, unit = pitch * held.itemsize, math.prod(shape) * dtype.itemsize
    if max(source_unit, unit) > min(max(storage.pager.block_bytes, MIB), _LARGEST_UNIT):
        return None

    def convert(units: Tensor, target: Tensor) -> None:
        values = units.view(held).as_strided((len(units), *shape), (pitch, *stride))
        target.view(dtype).view(values.shape).copy_(values)

    return Converted(source, source_unit, unit, convert)


def _units_of(layout: Layout) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Cuts it into the smallest units that lie in order: the step between them, their shape and strides."""
    dims = [(size, step) for size, step in zip(layout.shape, layout.stride, strict=True) if size > 1]
    spans = [1 + sum((size - 1) * step for size, step in dims[outer:]) for outer in range(len(dims) + 1)]
    outer, pitch = 0, spans[0]
    for index, (size, step) in enumerate(dims):
        if step < spans[index + 1] or (index and pitch != size * step):
            break
        outer, pitch = index + 1, step
    return pitch, tuple(size for size, _ in dims[outer:]), tuple(step for _, step in dims[outer:])
