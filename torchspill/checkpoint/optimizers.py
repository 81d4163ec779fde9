"""Optimizers, those inside them, and how their state is laid out in a checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor, nn

from torchspill.checkpoint import names, trees
from torchspill.checkpoint.state_trees import Packer, is_plain_data
from torchspill.errors import OperandError, OperandTypeError


class Optimizer(Protocol):
    """Many wrappers are not subclasses of torch's."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
Groups: TypeAlias = list[dict[str, Tensor]]


def listed(optimizers: Optimizers) -> list[Optimizer]:
    given: list[Any] = (
        list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers] * (optimizers is not None)
    )
    for each in given:
        has_state_dict = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (has_state_dict and _is_optimizer(each) and param_groups(each)):
            raise OperandTypeError(
                "optimizer must be a torch.optim.Optimizer, a wrapper of one with state_dict() and "
                f"load_state_dict(), or a list of them, not {type(each).__name__}."
            )
        if any(type(layer).__name__ == "ZeroRedundancyOptimizer" for layer in layers_of(each)):
            raise OperandTypeError(
                "A ZeroRedundancyOptimizer gives its state only to one rank, whole. Shard with fully_shard, "
                "or keep each rank's optimizer.optim.state_dict() in extra."
            )
    return given


def _is_optimizer(value: object) -> bool:
    """A scheduler also has an optimizer, a state dict and a step."""
    return not isinstance(value, nn.Module | type) and (
        hasattr(value, "param_groups") or (hasattr(value, "zero_grad") and hasattr(value, "step"))
    )


def _wrapped(optimizer: object) -> Iterator[Any]:
    for value in getattr(optimizer, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        yield from filter(_is_optimizer, items if isinstance(value, dict | list | tuple) else [value])


def layers_of(optimizer: Optimizer) -> list[Any]:
    """It, and those inside it at any depth."""
    found = [optimizer]
    for layer in found:
        found.extend(inner for inner in _wrapped(layer) if all(inner is not each for each in found))
    return found


def holders(optimizer: Optimizer) -> list[Any]:
    """The layers with a ``state`` of their own, and so not the wrappers that trainers add."""
    return [
        each for each in layers_of(optimizer) if isinstance(getattr(each, "__dict__", {}).get("state"), dict)
    ]


def param_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    if hasattr(optimizer, "param_groups"):
        return list(optimizer.param_groups)
    groups = (group for layer in layers_of(optimizer) for group in getattr(layer, "param_groups", ()))
    return list({tuple(map(id, group["params"])): group for group in groups}.values())


def class_names(optimizer: Optimizer) -> list[str]:
    """What it may have been saved as, with a trainer's wrapper or without. It is saved as the first."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return [type(each).__name__ for each in (inner, optimizer, getattr(inner, "optimizer", inner))]


def groups_by_name(model: nn.Module, optimizers: list[Optimizer]) -> list[Groups]:
    """The parameters of each group of each optimizer."""
    unseen = {id(parameter): name for name, parameter in names.parameters(model).items()}

    def name_of(parameter: Tensor) -> str:
        if id(parameter) not in unseen:
            raise OperandError(
                f"An optimizer has a parameter of shape {list(parameter.shape)} that is not the model's, "
                "or is in another group too. Pass a model that holds them all, such as a ModuleDict, "
                "and make the optimizer after fully_shard."
            )
        return unseen.pop(id(parameter))

    return [[{name_of(p): p for p in group["params"]} for group in param_groups(each)] for each in optimizers]


def has_torchs_layout(state_dict: Any, groups: Groups) -> bool:
    """Whether it has ``state``, and ``param_groups`` that number the parameters in order."""
    if not (isinstance(state_dict, dict) and isinstance(state_dict.get("state"), dict)):
        return False
    saved = state_dict.get("param_groups")
    if not (isinstance(saved, list) and all(isinstance(g, dict) and "params" in g for g in saved)):
        return False
    numbers = [number for group in saved for number in group["params"]]
    return [len(group["params"]) for group in saved] == list(map(len, groups)) and all(
        type(number) is int and number == index for index, number in enumerate(numbers)
    )


def flatten(model: nn.Module, optimizers: list[Optimizer], flat: trees.Flattened) -> dict[str, Any]:
    """``optimizer`` is as from torch's ``get_optimizer_state_dict``, which would step a new optimizer.

    ``optimizers`` has, for each, what that layout has no place for.
    """
    parameters = names.parameters(model)
    merged: dict[str, Any] = {"state": {}, "param_groups": []}
    described = []
    for optimizer, groups in zip(optimizers, groups_by_name(model, optimizers), strict=True):
        state_dict, layers = optimizer.state_dict(), holders(optimizer)
        entry: dict[str, Any] = {"class": class_names(optimizer)[0], "groups": len(groups)}
        if has_torchs_layout(state_dict, groups):
            entry["others"] = _merge(state_dict, groups, merged)
        else:
            entry["whole"] = state_dict
            merged["param_groups"] += [{"params": list(group)} for group in groups]
        if "whole" in entry or len(layers) > 1:
            entry["holders"] = [type(layer).__name__ for layer in layers]
            entry["held"] = [_held(layer.state, groups) for layer in layers]
        described.append(entry)
    packer = Packer(flat, parameters, [layer.state for each in optimizers for layer in holders(each)])
    return {"optimizer": packer.pack(merged, "optimizer"), "optimizers": packer.pack(described, "optimizers")}


def _merge(state_dict: dict[str, Any], groups: Groups, merged: dict[str, Any]) -> dict[str, Any]:
    """Returns what is left of the state dict."""
    others = dict(state_dict)
    for saved, group in zip(others.pop("param_groups"), groups, strict=True):
        merged["param_groups"].append(saved | {"params": list(group)})
    numbered = dict(enumerate(name for group in groups for name in group))
    state = others.pop("state")
    merged["state"] |= {numbered[key]: value for key, value in state.items() if key in numbered}
    return others | {"state": {key: value for key, value in state.items() if key not in numbered}}


def _held(state: dict[Any, Any], groups: Groups) -> dict[str, dict[Any, Any]]:
    """A wrapper's state dict often leaves out its own state or the wrapped one's, or fails to restore it."""
    return {
        name: {key: value for key, value in state[parameter].items() if is_plain_data(value)}
        for group in groups
        for name, parameter in group.items()
        if isinstance(state.get(parameter), dict)
    }
