"""Copies between the CPU and a GPU. Those of a whole paged storage into another need not use the link."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchspill import _gpu
from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged.kernels import Operand
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.op_facts import Call
from torchspill.memory.stateful.blocks import Kind, Label, Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage, shift_for


def moved(call: Call, wrap: Callable[[PagedStorage, Layout], Tensor]) -> Tensor | None:
    """The result of ``_to_copy``. None, with nothing done, unless all that changes is the device."""
    tensor, options = call.args[0], call.kwargs
    if (device := options.get("device")) is None or _gpu.is_gpu(device) == tensor.is_cuda:
        return None
    source, layout = storage_of(tensor), Layout.of(tensor)
    pager, device = source.pager, _gpu.with_an_index(device)
    changes_more = options.get("pin_memory") or any(
        options.get(name) not in (None, same)
        for name, same in {
            "dtype": layout.dtype,
            "layout": torch.strided,
            "memory_format": torch.preserve_format,
        }.items()
    )
    with pager.exclusive():
        if changes_more or pager.closed or source.nbytes < SMALLEST_PAGED_BYTES or not pager.serves(device):
            return None
        pager.prepare()
        if source.label.kind is Kind.PARAMETER and not source.on_gpu:  # The rest of its model will follow.
            pager.expect(pager.ledger.total() - pager.in_place[device].nbytes, device)
        if not _is_whole(source, layout):
            return None
        # The same blocks, so that they can share their copies on disk. On the CPU, the lead would be seen.
        lead = 0 if source.on_gpu else source.backing.lead
        role = (
            ("on the host", source.label.role) if source.on_gpu and pager.options.updates_on_the_cpu else None
        )
        target = pager.create_in_blocks(
            source.nbytes, Label(Kind.TEMPORARY, source.label.name, role), lead, device, source.backing.grain
        )
        if target is None:
            return None
        target.backing.shift = shift_for(lead)
        result = wrap(target, layout)
        pager.deferrals.hand_over(
            Operand(result, target, layout, Mode.OVERWRITE), Operand(tensor, source, layout, Mode.READ)
        )
        return result


def copy(target: Tensor, source: Tensor) -> bool:
    """Whether it has done ``target.copy_(source)``. Both are paged."""
    to, origin, layout = storage_of(target), storage_of(source), Layout.of(target)
    if to.on_gpu == origin.on_gpu or to.pager is not origin.pager or layout != Layout.of(source):
        return False
    with to.pager.exclusive():
        to.pager.prepare()
        if not (_is_whole(to, layout) and _is_whole(origin, layout)):
            return False
        to.pager.note_write(to)
        try:
            to.pager.deferrals.hand_over(
                Operand(target, to, layout, Mode.OVERWRITE), Operand(source, origin, layout, Mode.READ)
            )
        except TorchspillError as error:
            error.args = (f"{error} copy_ may have cleared part of the {to.label}, so run it again.",)
            raise
    return True


def _is_whole(storage: PagedStorage, layout: Layout) -> bool:
    is_plain = layout.is_dense() and not (layout.conj or layout.neg)
    return is_plain and layout.byte_range() == (0, storage.nbytes) and storage.is_out_of_reach()


def blocking_where_needed(call: Call, operands: Sequence[Operand]) -> Call:
    """A copy that went on after its op could find its host memory paged out, or being paged.

    From pageable memory CUDA has taken the bytes by the time that it returns, and frames are ordered.
    """
    makes_a_cpu_tensor = not call.facts.written and not _gpu.is_gpu(call.kwargs.get("device") or private.CPU)
    if makes_a_cpu_tensor or any(
        mode is not Mode.READ or _may_be_pinned(storage)
        for _, storage, _, mode in operands
        if not storage.on_gpu
    ):
        return call.with_arguments(lambda name, value: False if name == "non_blocking" else value)
    return call


def _may_be_pinned(storage: PagedStorage) -> bool:
    """By the memory that a handover gave it, or will."""
    return storage.last_deferred() is not None or any(block.pieces for block in storage.blocks)
