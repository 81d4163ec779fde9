"""``update_on="cpu"``: for the length of an optimizer's step, its parameters and gradients are on the CPU.

So the optimizer makes its state there, and chooses the CPU's kernels, as it would for copies that the program
had made. The copies and the update are deferred like any other. Each weight is updated when the next forward
pass first needs it, while the GPU is still busy with the layers before.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchspill import _torch as private
from torchspill.errors import OptionError
from torchspill.memory.attach.changes import fingerprint_of_state
from torchspill.memory.attach.optimizer_state import state_tensors
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.parameter import PagedParameter
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.stateful.layout import Layout

# What GradScaler leaves on a fused optimizer, which would copy them to the CPU and not wait.
_SCALERS_ATTRIBUTES = ("grad_scale", "found_inf")


class _Away(NamedTuple):
    """A parameter that is on the CPU, and an object that has what it was."""

    parameter: Tensor
    on_gpu: Tensor


class HostUpdates:
    """Steps may be nested, as when one optimizer wraps another. The outermost brings everything back."""

    def __init__(self, pages: Callable[[Tensor], bool]) -> None:
        self._pages = pages
        self._away: deque[_Away] = deque()
        self._running: list[int] = []

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns other arguments for the step, or None. A closure computes on the GPU, before the update."""
        if not (self._running or any(map(self._is_to_leave, _parameters_of(optimizer)))):
            return None
        _check_options(optimizer)
        self._running.append(id(optimizer))
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(self._call, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(self._call, optimizer, args[1]), *args[2:]), kwargs
        self._leave_the_gpu(optimizer)
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        if self._running and self._running[-1] == id(optimizer):
            self._running.pop()
            if not self._running:
                _come_back(self._away, with_gradients=False)

    def end_steps(self) -> None:
        """For those that an exception cut short. The program has seen the CPU's gradients since."""
        self._running.clear()
        if self._away:
            _come_back(self._away, with_gradients=True)

    def _call(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        running = self._running.copy()
        self.end_steps()
        result = closure(*args, **kwargs)
        self._running[:] = running
        self._leave_the_gpu(optimizer)
        return result

    def _is_to_leave(self, parameter: Tensor) -> bool:
        is_trained = parameter.requires_grad or parameter.grad is not None
        return is_trained and not parameter.is_cpu and self._pages(parameter)

    @torch.no_grad()
    def _leave_the_gpu(self, optimizer: Optimizer) -> None:
        _move_state(optimizer, self._pages)
        torch.clear_autocast_cache()  # torch will not exchange a tensor that it refers to.
        for parameter in filter(self._is_to_leave, _parameters_of(optimizer)):
            twin = _twin_of(parameter)
            with storage_of(
                private.local_part(parameter)
            ).pager.exclusive():  # No signal comes between these.
                _exchange(parameter, twin)
                self._away.append(_Away(parameter, twin))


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


@torch.no_grad()
def _come_back(away: deque[_Away], *, with_gradients: bool) -> None:
    """After an error, it goes on from the parameter that failed."""
    while away:
        parameter, on_gpu = away[0]
        private.local_part(on_gpu).copy_(private.local_part(parameter))
        if parameter.grad is None:
            on_gpu.grad = None
        elif with_gradients and on_gpu.grad is not None:
            private.local_part(on_gpu.grad).copy_(private.local_part(parameter.grad))
        with storage_of(private.local_part(on_gpu)).pager.exclusive():
            _exchange(*away.popleft())


def _move_state(optimizer: Optimizer, pages: Callable[[Tensor], bool]) -> None:
    """State that was loaded, or made with the optimizer, is on its parameters' device."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict) and pages(parameter):
            for key, value in state.items():
                if isinstance(value, Tensor) and not value.is_cpu:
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
