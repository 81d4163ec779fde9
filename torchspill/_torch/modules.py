"""Modules' own tables."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def tensor_holders(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters, and its own buffers. Changing these runs no hook."""
    return module._parameters, module._buffers


tables_of = operator.attrgetter("_parameters", "_buffers", "_modules")
compiled_in_place = operator.attrgetter("_compiled_call_impl")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def load_state_dict_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What ``module.to()`` does, for a conversion that leaves some tensors alone."""
    module._apply(convert)
