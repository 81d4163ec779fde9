"""Puts a saved optimizer's state dict together again, and loads it."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchspill.checkpoint import optimizers
from torchspill.checkpoint.optimizers import Groups, Optimizer
from torchspill.checkpoint.state_trees import is_plain_data


class OptimizerLoad:
    """``described`` is its entry in ``optimizers``, and ``settings`` are its groups in ``optimizer``."""

    def __init__(
        self, optimizer: Optimizer, groups: Groups, described: dict[str, Any], settings: list[dict[str, Any]]
    ) -> None:
        self._optimizer = optimizer
        self._groups = groups
        self._described = described
        self._settings = settings
        self._parameters = {name: parameter for group in groups for name, parameter in group.items()}

    def difference(self) -> str | None:
        """What keeps it from loading, though its class and its parameters' names are right."""
        described, here = self._described, [type(e).__name__ for e in optimizers.holders(self._optimizer)]
        # Without "holders", it was one optimizer with torch's layout, or was saved before they were listed.
        if (there := described.get("holders", here)) != here:
            return f"the optimizer is {' around '.join(there)} there, and {' around '.join(here)} here"
        if "whole" in described and self._needs_torchs_layout():
            return "the optimizer's state dict has a layout of its own there, and torch's layout here"
        if "holders" not in described and self._needs_its_own_layout():
            return "the optimizer's state dict has torch's layout there, and a layout of its own here"
        # What it keeps in a layout of its own may go by position.
        others = dict(described.get("others", {}))
        rest = [*others.pop("state", {}).values(), *others.values()]
        if "whole" in described or any(isinstance(value, dict | list | tuple) and value for value in rest):
            saved = [name for group in self._settings for name in group["params"]]
            for was, now in zip(saved, self._parameters, strict=True):
                if was != now:
                    return f"the optimizer has {was!r} there where it has {now!r} here, and its order matters"
        return None

    def _needs_torchs_layout(self) -> bool:
        method = getattr(type(self._optimizer), "load_state_dict", None)
        return method is torch.optim.Optimizer.load_state_dict and optimizers.has_torchs_layout(
            self._optimizer.state_dict(), self._groups
        )

    def _needs_its_own_layout(self) -> bool:
        try:
            state_dict = self._optimizer.state_dict()
        except Exception:  # Some have none to give before their first step.
            return False
        return not (isinstance(state_dict, dict) and {"state", "param_groups"} <= state_dict.keys())

    def plan(self, saved_state: dict[str, Any], unpack: Callable[[Any, str | None], Any]) -> None:
        """``unpack`` takes a skeleton, and the name of the parameter whose state it is."""
        described = self._described
        self._held = unpack(described.get("held", []), None)
        self._numbered: dict[str, Any] = {}
        if "whole" in described:
            self._state_dict = unpack(described["whole"], None)
            return
        self._state_dict = unpack(described["others"], None) | {"param_groups": []}
        numbers = {name: number for number, name in enumerate(self._parameters)}
        for group, skeleton in zip(self._groups, self._settings, strict=True):
            settings = unpack(skeleton, None) | {"params": [numbers[name] for name in group]}
            settings.pop("param_names", None)  # The optimizer keeps its own, which are in its order.
            self._state_dict["param_groups"].append(settings)
        for name, number in numbers.items():
            if name in saved_state:
                self._state_dict["state"][number] = unpack(saved_state[name], name)
                self._numbered[name] = copy.copy(self._state_dict["state"][number])

    def restore(self) -> list[Any]:
        """Returns the optimizers that now hold state."""
        with _still_sharing(optimizers.layers_of(self._optimizer)):
            self._optimizer.load_state_dict(self._state_dict)
        holders = optimizers.holders(self._optimizer)
        for holder, held in zip(holders, self._held, strict=False):
            for name, parameter in self._parameters.items():
                if name in held or isinstance(holder.state.get(parameter), dict):
                    _put_back(holder.state.setdefault(parameter, {}), held.get(name, {}))
        for holder in () if self._held else holders:
            for name, saved in self._numbered.items():
                _undo_casts(holder.state.get(self._parameters[name]), saved)
        return holders


@contextlib.contextmanager
def _still_sharing(layers: list[Any]) -> Iterator[None]:
    """torch's loading replaces the groups and the state, which would leave a wrapper with the old ones."""
    sharing = collections.defaultdict(list)
    for attributes in (getattr(layer, "__dict__", {}) for layer in layers):
        for name in attributes.keys() & {"param_groups", "state"}:
            sharing[name, id(attributes[name])].append((attributes, attributes[name]))
    yield
    for (name, _), sharers in sharing.items():
        if replaced := [attributes[name] for attributes, old in sharers if attributes[name] is not old]:
            for attributes, _ in sharers:
                attributes[name] = replaced[-1]


@torch.no_grad()
def _put_back(state: dict[Any, Any], held: dict[Any, Any]) -> None:
    """Makes a parameter's state what it was, whatever ``load_state_dict`` made of it."""
    for key in [key for key, value in state.items() if key not in held and is_plain_data(value)]:
        del state[key]
    for key, saved in held.items():
        current = state.get(key)
        if not (isinstance(saved, Tensor) and isinstance(current, Tensor)):
            state[key] = saved
        elif (current.dtype, current.shape) != (saved.dtype, saved.shape):
            state[key] = saved.to(current.device)
        elif current is not saved:
            current.copy_(saved)  # It may be a view of a buffer that the optimizer also keeps.


def _undo_casts(current: Any, saved: Any) -> Any:
    """torch casts state to its parameter's dtype, which loses bits where the optimizer kept more.

    It also rebuilds whatever it can iterate over, which garbles a string, and loses a deque's bound
    and a dict's default.
    """
    if isinstance(saved, Tensor) and isinstance(current, Tensor):
        return current if current.dtype == saved.dtype else saved.to(current.device)
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved.keys() & current.keys():
            current[key] = _undo_casts(current[key], saved[key])
        if isinstance(saved, collections.defaultdict) and type(current) is dict:
            return collections.defaultdict(saved.default_factory, current)
        return current
    if type(current) is not type(saved):
        return current
    if type(saved) in (list, tuple, collections.deque) and len(current) == len(saved):
        items = map(_undo_casts, current, saved)
        return (
            collections.deque(items, saved.maxlen) if type(saved) is collections.deque else type(saved)(items)
        )
    return saved if isinstance(saved, str) else current
