"""Paged parameters, and the hook that pages their gradients."""

import functools
from typing import Any

from torch import Tensor, nn

from torchspill import _torch_private as private
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.paged import PagedTensor, wrap
from torchspill.memory.stateful.storage import Kind, Label, storage_of


class PagedParameter(PagedTensor, nn.Parameter):  # type: ignore[misc]
    """What a Parameter's class becomes while it is paged."""

    ordinary_class: type[nn.Parameter] = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Libraries write type(parameter)(values) to make another of the same kind.
        return cls.ordinary_class(*args, **kwargs)

    def detach(self) -> Tensor:
        return self._sibling(self) if private.called_by_parameter_constructor() else super().detach()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "Parameter containing:\n" + super().__repr__()

    def __copy__(self) -> Tensor:
        return self._sibling(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        source, values = storage_of(self), private.get_data(self).clone()
        if not isinstance(values, PagedTensor):  # Too small to have been paged as a result.
            with source.pager.exclusive():
                storage = source.pager.adopt(values.untyped_storage(), source.label._replace(role=None))
            values = wrap(storage, Layout.of(values))
        with source.pager.exclusive():
            source.pager.relabel(storage_of(values), source.label._replace(role=None))
        result = memo[id(self)] = self._sibling(values)
        return result

    def as_ordinary(self, values: Tensor) -> Tensor:
        return private.as_class(self.ordinary_class, values, self.requires_grad)  # type: ignore[no-any-return]

    def _sibling(self, values: Tensor) -> Tensor:
        shell = storage_of(values).shell(Layout.of(values))
        sibling: Tensor = private.as_class(type(self), shell, self.requires_grad)
        page_future_gradients(sibling)
        return sibling


@functools.cache
def paged_class_for(cls: type[nn.Parameter]) -> type[PagedParameter]:
    """A user's subclass of Parameter keeps its methods."""
    if cls is nn.Parameter:
        return PagedParameter
    return type(f"Paged{cls.__name__}", (PagedParameter, cls), {"ordinary_class": cls})


def page_future_gradients(parameter: Tensor) -> None:
    can_train = parameter.is_floating_point() or parameter.is_complex()
    if not can_train or parameter.is_inference() or page_gradient in private.post_accumulate_hooks(parameter):
        return
    # A frozen parameter refuses hooks, but may be unfrozen later.
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(page_gradient)
    parameter.requires_grad_(requires_grad)


@private.never_compiled
def page_gradient(parameter: Tensor) -> None:
    gradient = parameter.grad
    # A gradient that requires grad is part of a graph for second derivatives, and must stay in it.
    if gradient is None or gradient.requires_grad or not isinstance(parameter, PagedTensor):
        return
    owner = storage_of(parameter)
    label = Label(Kind.GRADIENT, owner.label.name, (Kind.GRADIENT.value, owner.label.role))
    if isinstance(gradient, PagedTensor):
        storage = storage_of(gradient)
        if storage.label.kind is Kind.TEMPORARY:
            with storage.pager.exclusive():
                storage.pager.relabel(storage, label)
    elif private.is_ordinary(gradient) and not owner.pager.closed:
        with owner.pager.exclusive():
            owner.pager.prepare()
            storage = owner.pager.adopt(gradient.untyped_storage(), label)
        parameter.grad = wrap(storage, Layout.of(gradient))
