"""Decides how each op on paged tensors is run, and which of its results are paged."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill.errors import BudgetError, TorchspillError
from torchspill.memory.paged import (
    crossing,
    elementwise,
    experts,
    hits,
    kernels,
    oversized,
    rearranging,
    rows,
)
from torchspill.memory.paged.kernels import Operand, Paged
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.lists import Lists, bump_versions
from torchspill.memory.paged.op_facts import Call, OpFacts, Route, facts_of, map_tensors
from torchspill.memory.pager.pager import grain_for
from torchspill.memory.stateful.blocks import Kind, Mode
from torchspill.memory.stateful.layout import Layout, contiguous_strides
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage, temporary_of

_MM = torch.ops.aten.mm.default
_COPIES = ("_to_copy", "copy_", "_foreach_copy_")


class Dispatcher:
    """The ``__torch_dispatch__`` of ``wrapper_class``."""

    def __init__(self, wrapper_class: type[Tensor]) -> None:
        self._wrapper_class = wrapper_class
        self._routes: dict[Route, Callable[[Call], Any]] = {
            Route.COMPOSITE: self._composite,
            Route.PYTHON_KERNEL: lambda call: private.run_python_kernel(
                call.facts.op, call.args, call.kwargs
            ),
            Route.SCATTER_GRADIENTS: self._scatter_gradients,
            Route.VIEW: lambda call: self._view(call.facts, call.args, call.kwargs),
            Route.METADATA: self._metadata,
            Route.SET: self._set,
            Route.RESIZE: self._resize,
            Route.FACTORY: self._factory,
            Route.LIST: Lists(
                wrapper_class, self._kernel, lambda c: self._hit(c.facts, c.args, c.kwargs)
            ).run,
            Route.COLLECTIVE: self._collective,
            Route.CONCATENATE: self._concatenate,
            Route.COPY: self._copy,
            Route.CONVERT: self._convert,
            Route.RECORD_STREAM: self._record_stream,
            Route.KERNEL: self._kernel,
        }

    def run(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        facts = facts_of(op)
        if facts.route is Route.VIEW and not private.count_dispatch_modes():
            return self._view(facts, args, kwargs)
        if (result := self._hit(facts, args, kwargs)) is hits.MISS:
            return self._run_slowly(Call(facts, args, kwargs))
        if facts.needs_version_bump:
            bump_versions(facts, args)
        return result

    def _hit(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not facts.can_hit or private.count_dispatch_modes():
            return hits.MISS
        if (hit := hits.run(facts, args, kwargs, self._wrapper_class)) is hits.MISS:
            return hit
        result, sources = hit
        return result if sources is None else self._page_in_place(result, sources)

    @private.never_compiled
    def _run_slowly(self, call: Call) -> Any:
        if private.is_faking():
            return self._fake(call)
        if call.facts.rearranges and (done := rearranging.run(call, self._wrapper_class)) is not None:
            return self.wrap(*done) if isinstance(done, Paged) else done
        return self._routes[call.facts.route](call)

    def _page_in_place(self, result: Any, sources: list[PagedStorage]) -> Any:
        """What ``_adopt_large`` does, for a hit. Each result of a list op goes by its own source."""
        if type(result) is list or type(result) is tuple:
            is_paired = type(result) is list and len(result) <= len(sources)
            parts = (
                self._page_in_place(r, [sources[i]] if is_paired else sources) for i, r in enumerate(result)
            )
            return type(result)(parts)
        if not isinstance(result, Tensor) or not _is_worth_paging(result, sources):
            return result
        pager, label = sources[0].pager, temporary_of(sources[0])
        if (pager.in_forward or private.in_backward()) and result.nbytes <= pager.in_place[
            result.device
        ].negligible_bytes:
            return result
        if (storage := pager.keep_in_place(result, label)) is None:
            with pager.exclusive():
                storage = pager.adopt(result.untyped_storage(), label)
        return self.wrap(storage, Layout.of(result))

    def wrap(self, storage: PagedStorage, layout: Layout) -> Any:
        return private.as_class(self._wrapper_class, storage.shell(layout))

    def _is_paged(self, value: object) -> bool:
        return isinstance(value, self._wrapper_class)

    def _composite(self, call: Call) -> Any:
        """A few, such as the fused RMSNorm, have a kernel of their own on a GPU."""
        if any(not t.is_cpu and private.has_kernel_on(call.facts.op, t.device) for _, t in call.tensors()):
            return self._kernel(call)
        return private.run_composite(call.facts.op, call.args, call.kwargs)

    # --- Ops that need no bytes ---

    def _fake(self, call: Call) -> Any:
        """FakeTensorMode leaves subclasses alone. It may run the kernel or not, so it gets true aliases."""

        def alias(tensor: Tensor) -> Tensor:
            if not self._is_paged(tensor):
                return tensor
            storage = storage_of(tensor)
            with storage.pager.exclusive():
                return Layout.of(tensor).over(storage.pager.share(storage, on_disk=not storage.on_gpu))

        return call.with_tensors(alias).run()

    def _metadata(self, call: Call) -> Any:
        with private.without_dispatch():
            return call.run()

    def _record_stream(self, call: Call) -> None:
        """The manager follows every stream that uses a frame, so only ordinary memory needs this."""
        if (ordinary := storage_of(call.args[0]).ordinary) is not None:
            call.with_tensors(lambda tensor: Layout.of(tensor).over(ordinary)).run()

    def _view(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base, cls = args[0], self._wrapper_class
        if not isinstance(base, cls):
            return self._kernel(Call(facts, args, kwargs))
        with private.without_dispatch():
            result = facts.kernel(*args, **kwargs)
            if type(result) is list:
                return [self._wrap_view(view, base, facts) for view in result]
            return self._wrap_view(result, base, facts)

    def _wrap_view(self, view: Any, base: Tensor, facts: OpFacts) -> Any:
        if view is base or not isinstance(view, Tensor):
            return view if type(view) is not tuple else tuple(self._wrap_view(v, base, facts) for v in view)
        if view.is_nested or view.layout is not torch.strided:
            raise TorchspillError(
                f"{facts.name} cannot view the paged {storage_of(base).label}. "
                "Copy it into an ordinary tensor first: torch.empty(t.shape, dtype=t.dtype).copy_(t)."
            )
        view = private.as_class(self._wrapper_class, view)
        view.inherit_from(base)
        return view

    def _set(self, call: Call) -> Any:
        target, *rest = call.args
        source: Any = rest[0] if rest else UntypedStorage(0, device=target.device)
        if not self._is_paged(target):
            storage = storage_of(source)
            with storage.pager.exclusive():
                real = Layout.of(source).over(storage.pager.share(storage, on_disk=False))
            return call.with_tensors(lambda tensor: real if tensor is source else tensor).run()
        if isinstance(source, Tensor):
            if source.dtype != target.dtype:
                raise RuntimeError(
                    f"Could not set tensor of type {source.dtype} to a tensor of {target.dtype}"
                )
            private.set_data(target, self.shell_for(target, source))
        else:
            layout = tuple(rest[1:])
            ordinary = torch.empty(0, dtype=target.dtype, device=target.device).set_(
                source.untyped(), *layout
            )
            private.set_data(target, self.shell_for(target, ordinary))
        return target

    @private.never_compiled
    def shell_for(self, target: Tensor, source: Tensor) -> Tensor:
        """What the paged ``target`` must point at, to become an alias of ``source``."""
        old = storage_of(target)
        with old.pager.exclusive():
            can_page = self._is_paged(source) or (
                private.is_ordinary(source) and old.pager.serves(source.device)
            )
        if not can_page:
            raise TorchspillError(
                f"The paged {old.label} cannot be rebound to a {type(source).__name__} on {source.device} "
                f"with layout {source.layout}: a manager pages only dense tensors, on the CPU and one CUDA "
                "device. Call manager.close() first."
            )
        real = private.own_storage(source)
        storage: PagedStorage | None = getattr(real, "paged", None)
        if storage is None:
            with old.pager.exclusive():
                old.pager.prepare()
                storage = old.pager.adopt(real, old.label)
        elif storage.label.kind is Kind.TEMPORARY and old.label.kind is not Kind.TEMPORARY:
            with storage.pager.exclusive():
                storage.pager.relabel(storage, old.label)
        return storage.shell(Layout.of(source))

    def _resize(self, call: Call) -> Any:
        target = call.args[0]
        if self._is_paged(target):
            shape = call.args[1].shape if isinstance(call.args[1], Tensor) else call.args[1]
            storage = storage_of(target)
            needed = (target.storage_offset() + math.prod(shape)) * target.element_size()
            if needed > storage.nbytes:
                with storage.pager.exclusive():
                    storage.pager.resizable(storage).resize_(needed)
                    storage.pager.note_size(storage)
            private.set_data(target, storage.shell(Layout.of(target)))
        return self._metadata(call)

    def _factory(self, call: Call) -> Any:
        """Results are paged however small, so that optimizer state is, and then whatever is made from it."""
        source = storage_of(call.args[0])
        pager = source.pager
        if call.facts.blank and (blank := self._blank(call, source)) is not None:
            return blank
        if not call.facts.blank and (filled := oversized.filled(call, source)) is not None:
            return filled
        result = self._metadata(call)
        if not (
            private.is_ordinary(result)
            and not _is_pinned(result)
            and self._can_page(result, result.device, source)
        ):
            return result
        layout = Layout.of(result)
        with pager.exclusive():
            pager.prepare()
            storage = pager.adopt(result.untyped_storage(), temporary_of(source))
            del result
            pager.page_if_unshared(storage)
        return self.wrap(storage, layout)

    def _blank(self, call: Call, source: PagedStorage) -> Any:
        """Takes no memory until it is used. None if it is not to be paged."""
        options = call.kwargs
        if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
            return None
        device = torch.empty(0, device=options.get("device") or source.device).device
        empty = getattr(torch.ops.aten, call.facts.name.replace("zeros", "empty")).default
        # Only the layout is wanted. Untouched host memory costs nothing, and is quicker than meta.
        where = {} if device == private.CPU else {"device": torch.device("meta")}
        like = self._metadata(Call(facts_of(empty), call.args, options | where))
        if like.is_quantized or not self._can_page(like, device, source):
            return None
        pager, nbytes, label = source.pager, like.untyped_storage().nbytes(), temporary_of(source)
        # What has another tensor's shape is its gradient or its state, and is used whole.
        is_a_weight = call.facts.name.startswith("new_") and not (pager.in_forward or private.in_backward())
        grain = grain_for(like.shape, nbytes, pager.block_bytes) if is_a_weight else 0
        with pager.exclusive():
            pager.prepare()
            if is_a_weight and source.backing.is_unused and device == private.CPU:
                storage = pager.create_unused(nbytes, label, grain)  # It may be given a part of the source.
            else:
                storage = pager.create(nbytes, label, 0, device, grain)
        return self.wrap(storage, Layout.of(like))

    @staticmethod
    def _can_page(result: Tensor, device: torch.device, source: PagedStorage) -> bool:
        return (
            not source.pager.closed
            and source.pager.already_serves(device)
            and result.dim() > 0
            and result.numel() > 0
            and not _is_an_activation(result, [source])
        )

    # --- Ops that need bytes ---

    def _collective(self, call: Call) -> Any:
        """DDP joins up to 250 MiB of weights to broadcast them. That buffer is its own, like its buckets."""
        held = []
        for _, tensor in call.tensors():
            if self._is_paged(tensor) and (storage := storage_of(tensor)).label.kind is Kind.TEMPORARY:
                with storage.pager.exclusive():
                    if not storage.pager.has_room_for(storage.nbytes, storage.device):
                        held.append(Layout.of(tensor).over(storage.pager.share(storage, on_disk=False)))
        return self._kernel(call)

    def _scatter_gradients(self, call: Call) -> Any:
        """They come back as the running layer's, which they would be had they not been accumulated."""
        if self._is_paged(call.kwargs["out"]):
            return self._kernel(call)

        def ordinary(tensor: Tensor) -> Tensor:
            if not self._is_paged(tensor):
                return tensor
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

        return call.with_tensors(ordinary).run()

    def _concatenate(self, call: Call) -> Any:
        """Joins contiguous tensors end to end one at a time: ``parameters_to_vector`` joins a whole model."""
        parts, first = call.args[0], call.args[0][0]
        source = storage_of(next(filter(self._is_paged, parts)))
        dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", 0)
        if (
            sum(part.nbytes for part in parts if self._is_paged(part)) <= source.pager.block_bytes
            or not (1 <= first.dim() <= 3 and dim in (0, -first.dim()))
            or not all(self._is_paged(part) or private.is_ordinary(part) for part in parts)
            or not all(p.dim() and (p.dtype, p.shape[1:]) == (first.dtype, first.shape[1:]) for p in parts)
            or any(part.device != first.device for part in parts)
        ):
            return self._kernel(call)
        shape = (sum(len(part) for part in parts), *first.shape[1:])
        if all(map(self._is_paged, parts)):
            result = first.new_empty(shape)
        else:
            result = torch.empty_strided(
                shape, contiguous_strides(shape), dtype=first.dtype, device=first.device
            )
        for target, part in zip(result.split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        return result

    def _convert(self, call: Call) -> Any:
        moved = crossing.moved(call, self.wrap) if self._is_paged(call.args[0]) else None
        return self._kernel(call) if moved is None else moved

    def _copy(self, call: Call) -> Any:
        """A copy to or from an ordinary tensor can be cut anywhere, so their layouts need not agree."""
        target, source, *options = call.args
        if self._is_paged(target) and self._is_paged(source):
            same = storage_of(target) is storage_of(source) and Layout.of(target) == Layout.of(source)
            is_done = (same and storage_of(target).backing.alive) or crossing.copy(target, source)
            return target if is_done else self._kernel(call)
        wrapper, other = (target, source) if self._is_paged(target) else (source, target)
        if not (isinstance(other, Tensor) and private.is_ordinary(other) and other.shape == wrapper.shape):
            return self._kernel(call)
        storage, layout = storage_of(wrapper), Layout.of(wrapper)
        start, stop = layout.byte_range()
        if (
            stop - start <= storage.pager.block_bytes
            or 0 in target.stride()
            or storage.outside() is not None
            or (layout.stride == other.stride() and layout.is_dense())
        ):
            return self._kernel(call)
        outermost = max(range(wrapper.dim()), key=lambda dim: layout.stride[dim] * (layout.shape[dim] > 1))
        for halves in zip(target.chunk(2, outermost), source.chunk(2, outermost), strict=True):
            self._copy(Call(call.facts, (*halves, *options), call.kwargs))
        return target

    def _kernel(self, call: Call) -> Any:
        operands, only_paged = self._operands(call)
        if not operands:
            return call.run()
        if call.facts.name in _COPIES:
            call = crossing.blocking_where_needed(call, operands)
        source = operands[0].storage
        page_results = only_paged and not source.pager.closed and call.facts.built_in
        pagers = {operand.storage.pager for operand in operands}
        with source.pager.exclusive() if len(pagers) == 1 else _all_exclusive(pagers):
            for pager in pagers:
                pager.prepare()
            written = [operand.storage for operand in operands if operand.mode is not Mode.READ]
            for storage in written:
                storage.pager.note_write(storage)
            if call.facts.norm and (known := source.pager.norms.ask(call, operands)) is not None:
                return known
            if page_results:
                deferred, result = source.pager.deferrals.defer(call, operands, self.wrap)
                if deferred:
                    return result
            result = self._run_now(call, operands, page_results)
            for storage in written:
                if storage.label.kind is Kind.GRADIENT and storage.is_out_of_reach():
                    storage.backing.norms = storage.pager.norms.after_write(storage)
            return result

    def _run_now(self, call: Call, operands: list[Operand], page_results: bool) -> Any:
        for _, storage, _, _ in operands:
            if storage.last_deferred() is not None:
                storage.pager.deferrals.catch_up([storage])
        if elementwise.should_slice(call, operands, page_results):
            result = elementwise.run_sliced(call, operands, page_results)
        else:
            try:
                if call.facts.takes_rows:
                    result = rows.look_up(call, operands)
                elif call.facts.takes_experts:
                    result = experts.multiply(call, operands)
                elif call.facts.op is _MM and not (call.args[0].numel() and call.args[1].numel()):
                    result = experts.multiply_nothing(call, operands)
                else:
                    result = kernels.run_whole(call, operands)
            except BudgetError as error:
                oversized.check_can_run(call, operands, error)
                result = oversized.run(call, operands)
        if page_results:
            result = self._adopt_large(result, [operand.storage for operand in operands])
        return self._wrap_results(result)

    def _operands(self, call: Call) -> tuple[list[Operand], bool]:
        """The paged operands, and whether all the others are scalars."""
        operands, only_paged = [], True
        for name, tensor in call.tensors():
            if not isinstance(tensor, self._wrapper_class):
                only_paged = only_paged and tensor.dim() == 0 and private.is_ordinary(tensor)
                continue
            layout, mode = Layout.of(tensor), Mode.READ
            if name in call.facts.written:
                overwrites = call.facts.overwrites_self and layout.is_dense()
                mode = Mode.OVERWRITE if overwrites else Mode.WRITE
            operands.append(Operand(tensor, storage_of(tensor), layout, mode))
        return operands, only_paged

    def _adopt_large(self, result: Any, sources: list[PagedStorage]) -> Any:
        """Optimizer temporaries and autocast's cached casts would otherwise add up to a copy of the model."""
        source = sources[0]

        def adopt(tensor: Tensor) -> Any:
            if not _is_worth_paging(tensor, sources):
                return tensor
            return Paged(
                source.pager.adopt(tensor.untyped_storage(), temporary_of(source)), Layout.of(tensor)
            )

        return map_tensors(adopt, result)

    def _wrap_results(self, result: Any) -> Any:
        if isinstance(result, Paged):
            result.storage.pager.page_if_unshared(result.storage)
            return self.wrap(*result)
        if type(result) is list or type(result) is tuple:
            return type(result)([self._wrap_results(item) for item in result])
        return result


@contextlib.contextmanager
def _all_exclusive(pagers: set[Lender]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # In one order, or two threads with two managers could each wait for the other.
        for pager in sorted(pagers, key=id):
            stack.enter_context(pager.exclusive())
        yield


def _is_worth_paging(result: Tensor, sources: list[PagedStorage]) -> bool:
    if result.layout is not torch.strided or result.is_nested or result.nbytes < SMALLEST_PAGED_BYTES:
        return False
    if not private.is_ordinary(result) or _is_pinned(result) or _is_an_activation(result, sources):
        return False
    pager = sources[0].pager
    if pager.already_serves(result.device):
        return True
    with pager.exclusive():
        return pager.serves(result.device)


def _is_pinned(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_pinned()


def _is_an_activation(result: Tensor, sources: list[PagedStorage]) -> bool:
    """A learnt query, repeated for a batch, is one. Paged, it would have to fit the budget whole."""
    return sources[0].pager.in_forward and result.nbytes > 2 * max(source.nbytes for source in sources)
