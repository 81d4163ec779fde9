"""``update_on="cpu"``: for the length of an optimizer's step, its parameters and gradients are on the CPU.

So the optimizer makes its state there, and chooses the CPU's kernels, as it would for copies that the program
had made. The copies and the update are deferred like any other. Each weight is updated when the next forward
pass first needs it, while the GPU is still busy with the layers before.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from torchspill import _torch as private
from torchspill.errors import OptionError, TorchspillError
from torchspill.memory.attach.changes import fingerprint_of_state
from torchspill.memory.attach.optimizer_state import state_tensors
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.parameter import PagedParameter
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.stateful.layout import Layout

# What GradScaler leaves on a fused optimizer, which would copy them to the CPU and not wait.
_SCALERS_ATTRIBUTES = ("grad_scale", "found_inf")


class _Away(NamedTuple):
    """A parameter that is on the CPU, an object that has what it was, and what both began with."""

    parameter: Tensor
    on_gpu: Tensor
    version: int
    storage: weakref.ref[UntypedStorage]


class _Announced(threading.local):
    """Whose step is about to run, and for each manager, which parameters it pages."""

    optimizer: weakref.ref[Optimizer] | None = None
    tests: tuple[Callable[[Tensor], bool], ...] = ()


_announced = _Announced()


def announce(optimizer: Optimizer, pages: Callable[[Tensor], bool]) -> None:
    """From the hook before its step."""
    if any(_is_to_leave(parameter, pages) for parameter in _parameters_of(optimizer)):
        _check_options(optimizer)
        private.around_step(optimizer, _step)
        earlier = _announced.tests if _announced.optimizer and _announced.optimizer() is optimizer else ()
        _announced.optimizer, _announced.tests = weakref.ref(optimizer), (*earlier, pages)


def _step(step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (_announced.optimizer and _announced.optimizer() is optimizer):
        return step(optimizer, *args, **kwargs)
    trip = _Trip(optimizer, _announced.tests)
    _announced.optimizer, _announced.tests = None, ()
    try:
        if callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(trip.call, kwargs["closure"])
        elif args and callable(args[0]):
            args = (functools.partial(trip.call, args[0]), *args[1:])
        else:
            trip.leave()
        result = step(optimizer, *args, **kwargs)
    finally:
        held = trip.come_back()
    trip.check(held)
    return result


class _Trip:
    """One step's parameters. A step inside it, as of a wrapped optimizer, finds them gone already."""

    def __init__(self, optimizer: Optimizer, tests: Sequence[Callable[[Tensor], bool]]) -> None:
        self._optimizer = optimizer
        self._pages = lambda parameter: any(pages(parameter) for pages in tests)
        self._away: list[_Away] = []
        self._is_aliased = False

    def call(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A closure computes on the GPU, and comes before the update."""
        self.come_back()
        result = closure(*args, **kwargs)
        self.leave()
        return result

    @torch.no_grad()
    def leave(self) -> None:
        _move_state(self._optimizer, self._pages)
        torch.clear_autocast_cache()  # torch will not exchange a tensor that it refers to.
        for parameter in _parameters_of(self._optimizer):
            if _is_to_leave(parameter, self._pages):
                twin, local = _twin_of(parameter), private.local_part(parameter)
                storage = weakref.ref(private.own_storage(private.local_part(twin)))
                with storage_of(local).pager.exclusive():  # No signal comes between these.
                    self._away.append(_Away(parameter, twin, private.version(local), storage))
                    _exchange(parameter, twin)

    @torch.no_grad()
    def come_back(self) -> list[weakref.ref[UntypedStorage]]:
        """Returns the copies' storages, which should now go."""
        away, self._away = self._away, []
        if not away:
            return []
        with storage_of(private.local_part(away[0].on_gpu)).pager.exclusive():  # A signal waits for them all.
            for parameter, other, _, _ in away:
                _exchange(parameter, other)
            parts = [(private.local_part(ours), private.local_part(twin)) for ours, twin, _, _ in away]
            self._is_aliased |= any(
                private.version(ours) != each.version for (ours, _), each in zip(parts, away, strict=True)
            )
            try:
                for parameter, twin, _, _ in away:
                    self._copy_back(parameter, twin)
            except TorchspillError as error:
                error.args = (f"{error} The optimizer's step had reached only some of the weights.",)
                raise
        return [
            each.storage
            for (_, twin), each in zip(parts, away, strict=True)
            if private.own_storage(twin) is each.storage()
        ]

    def _copy_back(self, parameter: Tensor, twin: Tensor) -> None:
        private.local_part(parameter).copy_(private.local_part(twin))
        # What torch's own optimizers leave in a gradient is of no use to anyone.
        may_be_changed = not type(self._optimizer).__module__.startswith("torch.optim.")
        if twin.grad is None:
            parameter.grad = None
        elif may_be_changed and parameter.grad is not None:
            private.local_part(parameter.grad).copy_(private.local_part(twin.grad))

    def check(self, copies: list[weakref.ref[UntypedStorage]]) -> None:
        if any(copy() is not None for copy in copies):
            gc.collect()
        if self._is_aliased or any(copy() is not None for copy in copies):
            raise _keeps_a_view(self._optimizer)


def _keeps_a_view(optimizer: Optimizer) -> OptionError:
    return OptionError(
        f"{type(optimizer).__name__} keeps a view of a parameter beyond one step, and what it writes there "
        'would be lost, as each step has new copies on the CPU. Leave out update_on="cpu".'
    )


def _is_to_leave(parameter: Tensor, pages: Callable[[Tensor], bool]) -> bool:
    is_trained = parameter.requires_grad or parameter.grad is not None
    return is_trained and not parameter.is_cpu and pages(parameter)


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _twin_of(parameter: Tensor) -> Tensor:
    twin = parameter.detach().to(private.CPU)
    if isinstance(parameter, PagedParameter) and isinstance(twin, PagedTensor):
        twin = private.as_class(type(parameter), storage_of(twin).shell(Layout.of(twin)))
    elif isinstance(parameter, PagedParameter):
        twin = parameter.as_ordinary(twin)
    twin.requires_grad_(parameter.requires_grad)
    if parameter.grad is not None:
        twin.grad_dtype = parameter.grad_dtype
        twin.grad = parameter.grad.detach().to(private.CPU)
    return twin


def _exchange(parameter: Tensor, other: Tensor) -> None:
    """The contents keep their hooks and their gradient accumulator, which DDP holds."""
    private.swap_whole(parameter, other)
    if private.is_distributed(parameter):
        ours, theirs = private.local_part(parameter), private.local_part(other)
        private.set_local_part(parameter, theirs)
        private.set_local_part(other, ours)


def _move_state(optimizer: Optimizer, pages: Callable[[Tensor], bool]) -> None:
    """State that was loaded, or made with the optimizer, is on its parameters' device."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict) and pages(parameter):
            for key, value in state.items():
                if isinstance(value, Tensor) and not value.is_cpu:
                    if isinstance(value, PagedTensor) and storage_of(value).label.kind is Kind.PARAMETER:
                        raise _keeps_a_view(optimizer)
                    state[key] = value.to(private.CPU)
    if fingerprint_of_state(optimizer) is None:  # Some of it is nested.
        for _, _, tensor in state_tensors(optimizer, pages):
            if not tensor.is_cpu:
                tensor.data = tensor.to(private.CPU)
    for name in _SCALERS_ATTRIBUTES:
        if isinstance(value := vars(optimizer).get(name), Tensor):
            setattr(optimizer, name, value.to(private.CPU))


def _check_options(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for name, value in group.items():
            values = value if isinstance(value, tuple) else (value,)
            if any(isinstance(each, Tensor) and not each.is_cpu for each in values):
                raise OptionError(
                    f'With update_on="cpu", the optimizer\'s {name} cannot be on the GPU. Give a number.'
                )
            if name in ("capturable", "differentiable") and value:
                raise OptionError(
                    f'With update_on="cpu", the optimizer cannot be {name}. Leave one of them out.'
                )
