"""Names a model's and an optimizer's state in a way that holds under any wrapper and any sharding."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from torchspill.errors import OperandError, OperandTypeError

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
# What torch.compile and activation checkpointing put in names.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise OperandTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    children = dict(model.named_children())
    return unwrapped(children["_orig_mod"]) if list(children) == ["_orig_mod"] else model


def canonical(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def listed(optimizers: Optimizers) -> list[Optimizer]:
    given: list[Any] = (
        list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers] * (optimizers is not None)
    )
    for each in given:
        if not isinstance(each, Optimizer):
            raise OperandTypeError(
                f"optimizer must be a torch.optim.Optimizer, or a list of them, not {type(each).__name__}."
            )
        if type(each).__name__ == "ZeroRedundancyOptimizer":
            raise OperandTypeError(
                "A ZeroRedundancyOptimizer gives its state only to one rank, whole. Shard with fully_shard, "
                "or keep each rank's optimizer.optim.state_dict() in extra."
            )
    return given


def class_name(optimizer: Optimizer) -> str:
    """Of the one inside, for the wrappers that trainers put around it."""
    return type(getattr(optimizer, "optimizer", optimizer)).__name__


def groups_by_name(model: nn.Module, optimizers: list[Optimizer]) -> list[list[dict[str, Tensor]]]:
    """The parameters of each group of each optimizer."""
    names = {id(parameter): canonical(name) for name, parameter in model.named_parameters()}

    def name_of(parameter: Tensor) -> str:
        if id(parameter) not in names:
            raise OperandError(
                f"An optimizer has a parameter of shape {list(parameter.shape)} that is not the model's, "
                "or is in another group too. Pass a model that holds them all, such as a ModuleDict, "
                "and make the optimizer after fully_shard."
            )
        return names.pop(id(parameter))

    return [[{name_of(p): p for p in group["params"]} for group in each.param_groups] for each in optimizers]


def optimizer_state(model: nn.Module, optimizers: list[Optimizer]) -> tuple[dict[str, Any], list[Any]]:
    """Laid out as by torch's ``get_optimizer_state_dict``, which is not used as it steps a new optimizer.

    The second result has, for each optimizer, its class, its number of groups, and its other entries.
    """
    merged: dict[str, Any] = {"state": {}, "param_groups": []}
    described = []
    for optimizer, groups in zip(optimizers, groups_by_name(model, optimizers), strict=True):
        others = dict(optimizer.state_dict())
        names: dict[int, str] = {}
        for saved, group in zip(others.pop("param_groups"), groups, strict=True):
            names |= dict(zip(saved["params"], group, strict=True))
            merged["param_groups"].append(saved | {"params": list(group)})
        state = others.pop("state")
        merged["state"] |= {names[key]: value for key, value in state.items() if key in names}
        others["state"] = {key: value for key, value in state.items() if key not in names}
        described.append({"class": class_name(optimizer), "groups": len(groups), "others": others})
    return merged, described
