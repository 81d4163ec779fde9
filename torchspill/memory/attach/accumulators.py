"""A leaf's gradient accumulator belongs to its contents, so a leaf whose contents are swapped gets a new one.

Optimizers that run in the backward pass, and libraries that average gradients, have hooked the old one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchspill import _torch as private
from torchspill.errors import TorchspillError

_SUCCESSOR = "torchspill.successor"


def accumulator_if_held(leaf: Tensor) -> Node | None:
    """None if nothing but Python holds the leaf, so that it can have none."""
    can_train = (leaf.is_floating_point() or leaf.is_complex()) and not leaf.is_inference()
    if not (can_train and private.other_holders(leaf)):
        return None
    return _accumulator_of(leaf) if leaf.requires_grad or isinstance(leaf, torch.nn.Parameter) else None


def hand_over(old: Node, leaf: Tensor, old_contents: Tensor, only_accumulates: bool) -> None:
    """The new accumulator runs the hooks of the old, which refuses to run itself."""
    new = _accumulator_of(leaf)
    new.register_prehook(functools.partial(_run_hooks, private.hooks_of(old, before=True)))
    new.register_hook(functools.partial(_run_hooks, private.hooks_of(old, before=False)))
    new.metadata.update(old.metadata)  # type: ignore[attr-defined]
    old.metadata[_SUCCESSOR] = new  # type: ignore[index]  # A leaf holds its accumulator only weakly.
    private.retarget_multi_grad_hooks(leaf, old, new)
    old.register_prehook(_refuse)
    if only_accumulates:
        # The last step's loss keeps the old contents alive, and must not keep their bytes.
        nothing = torch.empty((), dtype=leaf.dtype, device=leaf.device).expand(leaf.shape)
        private.set_data(old_contents, nothing)
        _Superseded.stand_for(old_contents, leaf)
    elif old_contents.requires_grad:
        old_contents.register_hook(_refuse)  # A trace holds the old contents, and makes new graphs of them.


def _accumulator_of(leaf: Tensor) -> Node:
    """A frozen leaf may have been hooked before it was frozen."""
    requires_grad = leaf.requires_grad
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return torch.autograd.graph.get_gradient_edge(leaf.requires_grad_()).node
    finally:
        leaf.requires_grad_(requires_grad)


def _run_hooks(hooks: dict[int, Callable[..., Any]], gradients: Any, *others: Any) -> Any:
    for hook in list(hooks.values()):
        changed = None if hook is _refuse else hook(gradients, *others)
        gradients = gradients if changed is None else changed
    return gradients


def _refuse(_: object) -> None:
    raise TorchspillError(
        "This backward pass belongs to a graph, a trace or a DistributedDataParallel made before its "
        "parameters were managed or given back, so its gradients would be lost. "
        "Build it after manage() or close()."
    )


class _Superseded(Tensor):
    """The old accumulator's ``variable``, through which a hook may reach for the leaf and its gradient."""

    _leaf: Tensor

    @classmethod
    def stand_for(cls, old_contents: Any, leaf: Tensor) -> None:
        old_contents._leaf = leaf
        old_contents.__class__ = cls

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = private.map_only(cls, lambda old: old._leaf, (args, kwargs or {}))
        return func(*args, **kwargs)
