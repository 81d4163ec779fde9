"""Modules' own tables."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize


def tensor_holders(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters, and its own buffers. Changing these runs no hook."""
    return module._parameters, module._buffers


tables_of = operator.attrgetter("_parameters", "_buffers", "_modules")
compiled_in_place = operator.attrgetter("_compiled_call_impl")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def load_state_dict_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


@functools.cache
def keep_parametrized_in_place(cls: type[Tensor]) -> None:
    """A parametrization swaps a subclass with itself, which fails if it has a view or a weak reference."""
    set_unless_swapped = parametrize._maybe_set

    def set_unless_same(target: Tensor, source: Tensor) -> None:
        if target is not source or not isinstance(target, cls):
            set_unless_swapped(target, source)

    parametrize._maybe_set = set_unless_same  # type: ignore[assignment]


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What ``module.to()`` does, for a conversion that leaves some tensors alone."""
    module._apply(convert)
