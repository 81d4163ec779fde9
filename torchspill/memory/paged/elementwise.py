"""Runs an elementwise op slice by slice, so that no operand has to be in memory whole."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _gpu, _libc
from torchspill import _torch as private
from torchspill._sizes import KIB
from torchspill.errors import TorchspillError
from torchspill.memory.paged.kernels import Operand, Paged, Pinned, run_kernel
from torchspill.memory.paged.op_facts import Call, facts_of
from torchspill.memory.paged.slicing import fused_slices, slices
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.layout import Layout, contiguous_strides
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, temporary_of

_SMALLEST_DIRECT_RESULT = 256 * KIB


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
    model = _model_of(operands)
    if not _has_unambiguous_layout(model) or not _keeps_layout(call, model):
        return False
    paged = {id(wrapper): layout for wrapper, _, layout, _ in operands}
    _, shape, stride, _, _, _ = model.layout
    for name, tensor in call.tensors():
        if (layout := paged.get(id(tensor))) is None and not private.is_ordinary(tensor):
            return False
        if tensor.dim() == 0 and (call.facts.fused_optimizer or name not in call.facts.written):
            continue
        layout = layout or Layout.of(tensor)
        if layout.shape != shape or layout.stride != stride or layout.conj or layout.neg:
            return False
    for written in operands:
        if written.mode is not Mode.READ:
            if written.storage.outside() is not None:
                return False
            for other in operands:  # Overlapping operands are for the kernel to refuse.
                if other.storage is written.storage and other is not written and _overlap(written, other):
                    return False
    return True


def _model_of(operands: Sequence[Operand]) -> Operand:
    """The first that is no scalar, if any."""
    return next((operand for operand in operands if operand.layout.shape), operands[0])


def _has_unambiguous_layout(operand: Operand) -> bool:
    """The stride of a dimension of size 1 is free, and kernels choose it by rules of their own."""
    layout = operand.layout
    return layout.is_dense() and (1 not in layout.shape or layout.stride == contiguous_strides(layout.shape))


def _keeps_layout(call: Call, model: Operand) -> bool:
    if not (options := call.kwargs) or call.facts.fused_optimizer:
        return True
    memory_format = options.get("memory_format") or torch.preserve_format
    contiguous = model.layout.stride == contiguous_strides(model.layout.shape)
    return (
        (memory_format is torch.preserve_format or (memory_format is torch.contiguous_format and contiguous))
        and (options.get("device") in (None, private.CPU) or _gpu.is_gpu(options["device"]))
        and options.get("layout") in (None, torch.strided)
        and not options.get("pin_memory")
    )


def _overlap(written: Operand, other: Operand) -> bool:
    (start, stop), (other_start, other_stop) = written.layout.byte_range(), other.layout.byte_range()
    return (start, stop) != (other_start, other_stop) and start < other_stop and other_start < stop


def run_sliced(call: Call, operands: Sequence[Operand], page_result: bool) -> Any:
    """Like ``run_whole``, but with only a slice of each operand, and of the result, in memory at a time."""
    model = _model_of(operands)
    ranges = slice_ranges(call, operands, math.prod(model.layout.shape))
    if call.facts.name == "equal":
        return all(run_slice(call, operands, start, stop) for start, stop in ranges)
    if call.facts.written:
        mapped = _mapped_source(call, model)
        for start, stop in ranges:
            try:
                run_slice(call, operands, start, stop)
                if mapped is not None:
                    _page_out(mapped, start, stop)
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


def _mapped_source(call: Call, model: Operand) -> Tensor | None:
    """Of a large copy from a mapped file, as in ``load_state_dict``. What has been read would stay in RSS."""
    source = call.args[1] if call.facts.name == "copy_" else None
    if not (isinstance(source, Tensor) and source.is_cpu and private.is_ordinary(source) and source.dim()):
        return None
    is_small = model.storage.pager.has_room_for(source.nbytes, private.CPU)
    if is_small or source.untyped_storage().resizable():
        return None
    return source if _libc.mapping_at(source.data_ptr())[1] else None


def _page_out(tensor: Tensor, start: int, stop: int) -> None:
    """It changes no value. The system maps a file by huge pages, so this goes back to the last."""
    first, last = (tensor.data_ptr() + at * tensor.itemsize for at in (start, stop))
    first = max(first - _libc.HUGE_PAGE, tensor.data_ptr()) & -_libc.PAGE
    _libc.advise(first, last - first, _libc.MADV_PAGEOUT)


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
    layouts = [layout.flat(start, stop) if layout.shape else layout for _, _, layout, _ in operands]
    spans = [(o.storage, *layout.byte_range(), o.mode) for o, layout in zip(operands, layouts, strict=True)]
    with Pinned(call.facts.name, spans) as pinned:
        parts = {
            id(wrapper): layout.over(pinned.real(storage))
            for (wrapper, storage, _, _), layout in zip(operands, layouts, strict=True)
        }
        for _, tensor in call.tensors():
            if id(tensor) not in parts and tensor.dim():
                parts[id(tensor)] = Layout.of(tensor).flat(start, stop).over(tensor.untyped_storage())
        result = run_kernel(call.replacing(parts), operands)
        if call.facts.written:
            result = None
        parts.clear()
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
    with Pinned("result", [(result.storage, *part.byte_range(), Mode.OVERWRITE)]) as pinned:
        part.over(pinned.real(result.storage)).copy_(values)
