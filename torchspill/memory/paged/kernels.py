"""Runs a kernel on the real bytes of paged operands."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from torchspill import _gpu
from torchspill import _torch as private
from torchspill.memory.paged.op_facts import Call, Route, map_tensors
from torchspill.memory.pager.leases import Lease, Span
from torchspill.memory.pager.pager import Pager
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

_AS_IT_IS = contextlib.nullcontext()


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

    __slots__ = ("_op", "_spans", "leases")

    def __init__(self, op: str, spans: Sequence[Span]) -> None:
        self._op = op
        self._spans = spans
        self.leases: dict[Pager, Lease] = {}

    def __enter__(self) -> "Pinned":
        try:
            by_pager: dict[Pager, list[Span]] = {}
            for span in self._spans:
                by_pager.setdefault(span[0].pager, []).append(span)
            for pager, spans in by_pager.items():
                self.leases[pager] = pager.lease(self._op, spans)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for pager, lease in self.leases.items():
            pager.leases.let_go(lease, error_type is None)

    def real(self, storage: PagedStorage) -> UntypedStorage:
        return self.leases[storage.pager].storages[storage]


def run_whole(call: Call, operands: Sequence[Operand]) -> Any:
    """Results are ordinary tensors, operands that the op returned, or Paged views of operands."""
    try:
        return _run_whole(call, operands)
    except RuntimeError as error:
        outputs = [o for o in operands if o.mode is not Mode.READ]
        if not (call.facts.has_out and outputs and "not resizable" in str(error)):
            raise
    # An ``out`` must grow, which only ordinary memory can. Kernels resize before they write.
    held = [output.layout.over(output.storage.pager.resizable(output.storage)) for output in outputs]
    result = _run_whole(call, operands)
    del held
    return result


def _run_whole(call: Call, operands: Sequence[Operand]) -> Any:
    spans: list[Span] = []
    for _, storage, layout, mode in operands:
        # A collective goes on using its frame, which could then not grow for an op on the rest.
        whole = call.facts.reads_whole_storage or (call.facts.route is Route.COLLECTIVE and storage.on_gpu)
        start, stop = (0, storage.nbytes) if whole else layout.byte_range()
        if call.facts.has_out and mode is not Mode.READ:
            # A kernel may grow its output as far as the real storage reaches.
            stop = max(other.layout.byte_range()[1] for other in operands if other.storage is storage)
        spans.append((storage, start, stop, mode))
    with Pinned(call.facts.name, spans) as pinned:
        result = run_on_real_bytes(call, operands, pinned)
        if call.facts.route is Route.COLLECTIVE:
            for lease in pinned.leases.values():
                lease.work, lease.can_wait = private.unbox_work(result), not call.facts.point_to_point
    return result


def run_on_real_bytes(call: Call, operands: Sequence[Operand], pinned: Pinned) -> Any:
    """A function of its own, so that the real tensors are gone before their blocks are unpinned."""
    reals: dict[int, Tensor] = {}
    for wrapper, storage, layout, _ in operands:
        # Autograd is off here, but kernels look at the flag to choose how they multiply.
        real = reals[id(wrapper)] = layout.over(pinned.real(storage))
        if wrapper.requires_grad:
            real.requires_grad_()
    autocast = private.with_callers_autocast() if call.facts.autocast_inside else _AS_IT_IS
    with private.as_in_a_kernel(), autocast:
        result = run_kernel(call.replacing(reals), operands)
        for real in reals.values() if call.facts.must_be_awaited else ():
            private.wait_for_functional_collective(real)
    if call.facts.can_hit:  # It resizes nothing, and returns no view of an operand.
        return call.args[0] if call.facts.written and result is not None else result

    for wrapper, storage, layout, mode in operands:
        if mode is not Mode.READ and (resized := Layout.of(reals[id(wrapper)])) != layout:
            storage.pager.note_size(storage)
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


def run_kernel(call: Call, operands: Sequence[Operand]) -> Any:
    """``call`` has real tensors in the places of ``operands``."""
    pager = operands[0].storage.pager
    # One that may have drawn random numbers or written something cannot be run again.
    return _gpu.retry_out_of_memory(call.run, lambda: pager.relieve_gpu() and call.facts.repeatable)
