"""Makes a model's packed stacks of experts dense again, for a checkpoint that has them dense."""

import contextlib
import operator
from typing import Any

from torch import Tensor, nn

from torchspill.checkpoint import names, trees
from torchspill.checkpoint.optimizers import Optimizer, param_groups
from torchspill.nn import stacks


def expand_as_saved(
    model: nn.Module, optimizers: list[Optimizer], state: dict[str, Any], undo: contextlib.ExitStack
) -> list[str]:
    """Leaves the model and the optimizers as if those stacks had been skipped. Returns their names."""
    saved = state.get("optimizer", {"state": {}, "param_groups": []})
    expanded: dict[str, tuple[Tensor, Tensor]] = {}
    for packed, held_as in stacks.packed_stacks(model):
        name = names.canonical(held_as[0])
        trains = packed._origin.would_train or name in saved["state"]
        if trees.key_of(state["model"].get(name)) is not None and (stacks.may_train_anew() or not trains):
            dense = stacks.blank_like(packed, trains)
            undo.callback(stacks.assign, model, held_as, packed)
            stacks.assign(model, held_as, dense)
            expanded[name] = packed, dense
    groups = [group for optimizer in optimizers for group in param_groups(optimizer)] if expanded else []
    for group, saved_group in zip(groups, saved["param_groups"], strict=False):
        _regroup(group, saved_group["params"], expanded, undo)
    return list(expanded)


def _regroup(
    group: dict[str, Any],
    saved_names: list[str],
    expanded: dict[str, tuple[Tensor, Tensor]],
    undo: contextlib.ExitStack,
) -> None:
    """An optimizer of the trainable parameters lacks the packed stacks, and one of them all has them."""
    parameters, labels = group["params"], group.get("param_names", [])
    for items in (parameters, labels):
        undo.callback(operator.setitem, items, slice(None), list(items))
    successors = {id(packed): dense for packed, dense in expanded.values()}
    parameters[:] = [successors.get(id(parameter), parameter) for parameter in parameters]
    held = set(map(id, parameters))
    for index, name in enumerate(saved_names):
        if name in expanded and id(expanded[name][1]) not in held:
            parameters.insert(index, expanded[name][1])
            labels.insert(index, name)
