"""Runs a kernel on the real bytes of paged operands, whole or slice by slice."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchspill import _gpu
from torchspill import _torch_private as private
from torchspill._sizes import KIB
from torchspill.errors import TorchspillError
from torchspill.memory.stateful.blocks import Kind, Label, Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.op_facts import Call, Route, facts_of, map_tensors
from torchspill.memory.stateful.slicing import fused_slices, slices
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage, Pager, Pin, Span

_SMALLEST_DIRECT_RESULT = 256 * KIB


class Operand(NamedTuple):
    """A paged tensor in a call."""

    wrapper: Tensor
    storage: PagedStorage
    layout: Layout
    mode: Mode


class Paged(NamedTuple):
    """A result that is yet to be wrapped."""

    storage: PagedStorage
    layout: Layout


class Pinned:
    """Holds spans in memory for the length of a ``with``. They may belong to several managers."""

    def __init__(self, op: str, spans: Sequence[Span]) -> None:
        self._op = op
        self._spans = spans
        self.pins: dict[Pager, Pin] = {}

    def __enter__(self) -> "Pinned":
        try:
            by_pager: dict[Pager, list[Span]] = {}
            for span in self._spans:
                by_pager.setdefault(span.storage.pager, []).append(span)
            for pager, spans in by_pager.items():
                self.pins[pager] = pager.pin(self._op, spans)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for pager, pin in self.pins.items():
            pager.unpin(pin, error_type is None)

    def real(self, storage: PagedStorage) -> UntypedStorage:
        return self.pins[storage.pager].storages[storage]


def run_whole(call: Call, operands: Sequence[Operand]) -> Any:
    """Results are ordinary tensors, operands that the op returned, or Paged views of operands."""
    try:
        return _run_whole(call, operands)
    except RuntimeError as error:
        outputs = [o for o in operands if o.mode is not Mode.READ and o.storage.ordinary is None]
        if not (call.facts.has_out and outputs and "not resizable" in str(error)):
            raise
    # An ``out`` must grow, which only ordinary memory can. Kernels resize before they write.
    held = [
        output.layout.over(output.storage.pager.share(output.storage, on_disk=False)) for output in outputs
    ]
    result = _run_whole(call, operands)
    del held
    return result


def _run_whole(call: Call, operands: Sequence[Operand]) -> Any:
    spans = []
    for _, storage, layout, mode in operands:
        # A collective goes on using its frame, which could then not grow for an op on the rest.
        whole = call.facts.reads_whole_storage or (storage.on_gpu and call.facts.route is Route.COLLECTIVE)
        start, stop = (0, storage.nbytes) if whole else layout.byte_range()
        if call.facts.has_out and mode is not Mode.READ:
            # A kernel may grow its output as far as the real storage reaches.
            stop = max(other.layout.byte_range()[1] for other in operands if other.storage is storage)
        spans.append(Span(storage, start, stop, mode))
    with Pinned(call.facts.name, spans) as pinned:
        result = _run_on_real_bytes(call, operands, pinned)
        if call.facts.route is Route.COLLECTIVE:
            for pin in pinned.pins.values():
                pin.work, pin.can_wait = private.unbox_work(result), not call.facts.point_to_point
    return result


def _run_on_real_bytes(call: Call, operands: Sequence[Operand], pinned: Pinned) -> Any:
    """A function of its own, so that the real tensors are gone before their blocks are unpinned."""
    reals: dict[int, Tensor] = {}
    for wrapper, storage, layout, _ in operands:
        # Autograd is off here, but kernels look at the flag to choose how they multiply.
        reals[id(wrapper)] = layout.over(pinned.real(storage)).requires_grad_(wrapper.requires_grad)
    autocast = private.with_callers_autocast() if call.facts.autocast_inside else contextlib.nullcontext()
    with private.as_in_a_kernel(), autocast:
        result = _run(call.with_tensors(lambda tensor: reals.get(id(tensor), tensor)), operands)
        for real in reals.values() if call.facts.must_be_awaited else ():
            private.wait_for_functional_collective(real)

    for wrapper, storage, layout, mode in operands:
        if mode is not Mode.READ and (resized := Layout.of(reals[id(wrapper)])) != layout:
            if storage.ordinary is not None:
                storage.backing.nbytes = storage.ordinary.nbytes()
            private.set_data(wrapper, storage.shell(resized))
    wrappers = {id(reals[id(operand.wrapper)]): operand.wrapper for operand in operands}
    storages = {private.storage_id(pinned.real(operand.storage)): operand.storage for operand in operands}
    ordinary_arguments = {id(tensor) for _, tensor in call.tensors()}

    def restore(tensor: Tensor) -> Any:
        if id(tensor) in wrappers:
            return wrappers[id(tensor)]
        if id(tensor) not in ordinary_arguments and private.is_ordinary(tensor):
            aliased = storages.get(private.storage_id(tensor.untyped_storage()))
            if aliased is not None:
                return Paged(aliased, Layout.of(tensor))
        return tensor

    return map_tensors(restore, result)


def _run(call: Call, operands: Sequence[Operand]) -> Any:
    while True:
        try:
            return call.run()
        except torch.OutOfMemoryError:
            # One that may have drawn random numbers or written something cannot be run again.
            if not (operands[0].storage.pager.relieve_gpu() and call.facts.repeatable):
                raise


def should_slice(call: Call, operands: Sequence[Operand], page_result: bool) -> bool:
    """Whether the op is large, and can be cut."""
    # One slice may be the whole op, for the sake of computing straight into the result's block.
    direct = page_result and call.facts.into is not None and not call.facts.written
    large = _SMALLEST_DIRECT_RESULT if direct else math.inf
    if not call.facts.elementwise or not any(
        o.wrapper.nbytes > min(o.storage.pager.block_bytes, large) for o in operands
    ):
        return False
    return lines_up(call, operands)


def lines_up(call: Call, operands: Sequence[Operand]) -> bool:
    """Whether the operands match element by element in memory."""
    model = max(operands, key=lambda operand: len(operand.layout.shape))
    if not _has_unambiguous_layout(model) or not _keeps_layout(call, model):
        return False
    paged = {id(operand.wrapper) for operand in operands}
    for name, tensor in call.tensors():
        if id(tensor) not in paged and not private.is_ordinary(tensor):
            return False
        if tensor.dim() == 0 and (call.facts.fused_optimizer or name not in call.facts.written):
            continue
        layout = Layout.of(tensor)
        if (layout.shape, layout.stride) != (model.layout.shape, model.layout.stride):
            return False
        if layout.conj or layout.neg:
            return False
    # Overlapping operands are for the kernel to refuse.
    return not any(_overlap(a, b) for a in operands if a.mode is not Mode.READ for b in operands) and not any(
        operand.storage.outside() is not None and operand.mode is not Mode.READ for operand in operands
    )


def _has_unambiguous_layout(operand: Operand) -> bool:
    """The stride of a dimension of size 1 is free, and kernels choose it by rules of their own."""
    layout = operand.layout
    return layout.is_dense() and (1 not in layout.shape or layout.stride == contiguous_strides(layout.shape))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _keeps_layout(call: Call, model: Operand) -> bool:
    options = call.kwargs
    memory_format = options.get("memory_format") or torch.preserve_format
    contiguous = model.layout.stride == contiguous_strides(model.layout.shape)
    return (
        (memory_format is torch.preserve_format or (memory_format is torch.contiguous_format and contiguous))
        and (options.get("device") in (None, private.CPU) or _gpu.is_gpu(options["device"]))
        and options.get("layout") in (None, torch.strided)
        and not options.get("pin_memory")
    )


def _overlap(written: Operand, other: Operand) -> bool:
    if written.storage is not other.storage:
        return False
    (start, stop), (other_start, other_stop) = written.layout.byte_range(), other.layout.byte_range()
    return (start, stop) != (other_start, other_stop) and start < other_stop and other_start < stop


def run_sliced(call: Call, operands: Sequence[Operand], page_result: bool) -> Any:
    """Like ``run_whole``, but with only a slice of each operand, and of the result, in memory at a time."""
    model = max(operands, key=lambda operand: len(operand.layout.shape))
    ranges = slice_ranges(call, operands, math.prod(model.layout.shape))
    if call.facts.name == "equal":
        return all(run_slice(call, operands, start, stop) for start, stop in ranges)
    if call.facts.written:
        for start, stop in ranges:
            try:
                run_slice(call, operands, start, stop)
            except TorchspillError as error:
                if start:
                    written = next(operand for operand in operands if operand.mode is not Mode.READ)
                    note_half_done(error, call, f"part of the {written.storage.label}")
                raise
        return written_result(call)

    if page_result and call.facts.into is not None:
        return _run_into_result(call, operands, model, ranges)
    result: Paged | Tensor | None = None
    for start, stop in ranges:
        part = run_slice(call, operands, start, stop)
        values = part[0] if isinstance(part, list) else part
        if result is None:
            result = _blank_result(model, values, page_result)
        fill(result, start, stop, values)
    return [result] if isinstance(part, list) else result


def written_result(call: Call) -> Any:
    """What an op returns that writes to its arguments."""
    if not private.schema(call.facts.op).returns:
        return None
    return next(value for name, value in call.arguments() if name in call.facts.written)


def note_half_done(error: Exception, call: Call, what: str) -> None:
    note = f"{call.facts.name} had already changed {what}, so running it again would change that twice."
    error.args = (f"{error} {note}",)


def _run_into_result(
    call: Call, operands: Sequence[Operand], model: Operand, ranges: Iterable[tuple[int, int]]
) -> Paged | Tensor:
    """Saves allocating the result and copying it, which is a third of default AdamW's work."""
    assert call.facts.into is not None
    result = _blank_result(model, run_slice(call, operands, 0, 0), paged=True)
    out = result
    if isinstance(result, Paged):
        out = result.storage.shell(result.layout)
        operands = [*operands, Operand(out, *result, Mode.OVERWRITE)]
    into = Call(facts_of(call.facts.into), call.args, {**call.kwargs, "out": out})
    for start, stop in ranges:
        run_slice(into, operands, start, stop)
    return result


def slice_ranges(call: Call, operands: Sequence[Operand], numel: int) -> Iterator[tuple[int, int]]:
    longest = min(operand.storage.pager.block_bytes // operand.layout.dtype.itemsize for operand in operands)
    if numel <= longest:
        return iter([(0, numel)])
    if call.facts.fused_optimizer:
        return fused_slices(numel, longest)
    return slices(numel, longest, 1 if operands[0].storage.on_gpu else torch.get_num_threads())


def run_slice(call: Call, operands: Sequence[Operand], start: int, stop: int) -> Any:
    parts = [o._replace(layout=o.layout.flat(start, stop)) if o.layout.shape else o for o in operands]
    with Pinned(call.facts.name, [Span(p.storage, *p.layout.byte_range(), p.mode) for p in parts]) as pinned:
        reals = {id(part.wrapper): part.layout.over(pinned.real(part.storage)) for part in parts}

        def cut(tensor: Tensor) -> Tensor:
            if id(tensor) in reals or tensor.dim() == 0:
                return reals.get(id(tensor), tensor)
            return Layout.of(tensor).flat(start, stop).over(tensor.untyped_storage())

        result = _run(call.with_tensors(cut), operands)
        if call.facts.written:
            result = None
        reals.clear()
    return result


def _blank_result(model: Operand, like: Tensor, paged: bool) -> Paged | Tensor:
    layout, pager = model.layout._replace(dtype=like.dtype, offset=0), model.storage.pager
    _, nbytes = layout.byte_range()
    if paged and nbytes >= SMALLEST_PAGED_BYTES and pager.serves(like.device):
        return Paged(pager.create(nbytes, temporary_of(model.storage), 0, like.device), layout)
    return torch.empty_strided(layout.shape, layout.stride, dtype=like.dtype, device=like.device)


def fill(result: Paged | Tensor, start: int, stop: int, values: Tensor) -> None:
    if isinstance(result, Tensor):
        Layout.of(result).flat(start, stop).over(result.untyped_storage()).copy_(values)
        return
    part = result.layout.flat(start, stop)
    with Pinned("result", [Span(result.storage, *part.byte_range(), Mode.OVERWRITE)]) as pinned:
        part.over(pinned.real(result.storage)).copy_(values)


def temporary_of(storage: PagedStorage) -> Label:
    return Label(Kind.TEMPORARY, storage.label.name)
