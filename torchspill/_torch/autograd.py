"""The engine's state, its nodes and its hooks."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._contextlib import context_decorator

from torchspill._torch.base import C, Function


def hooks_of(node: Any, *, before: bool) -> dict[int, Callable[..., Any]]:
    """The very dict that holds a graph node's Python hooks, now and later."""
    handle = (node.register_prehook if before else node.register_hook)(print)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    return hooks  # type: ignore[no-any-return]


def retarget_multi_grad_hooks(tensor: Tensor, old: Any, new: Any) -> None:
    """``register_multi_grad_hook`` keeps a list of nodes, and waits only for those that will run."""
    for hook in (tensor._backward_hooks or {}).values():
        if inspect.isfunction(hook) and hook.__module__ == "torch.autograd.graph":
            cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
            nodes = cells["grad_fns"].cell_contents if "grad_fns" in cells else []
            nodes[:] = [new if node is old else node for node in nodes]


def has_backward_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def post_accumulate_hooks(tensor: Tensor) -> list[Callable[..., None]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def remove_post_accumulate_hook(tensor: Tensor, hook: Callable[..., None]) -> None:
    hooks = tensor._post_accumulate_grad_hooks or {}
    for key in [key for key, value in hooks.items() if value is hook]:
        del hooks[key]


def decorated(function: Function, context: AbstractContextManager[Any]) -> Function:
    """As ``no_grad`` decorates: a generator is in the context whenever it runs, and its caller never."""
    return cast(Function, context_decorator(lambda: context, function))  # type: ignore[no-untyped-call]


#: A number for each call of ``backward``, and -1 outside them.
running_backward: Callable[[], int] = C._current_graph_task_id


def in_backward() -> bool:
    return C._current_graph_task_id() != -1  # type: ignore[no-any-return]


count_of_nodes: Callable[[], int] = C._autograd._get_sequence_nr


def number_of_running_node() -> int | None:
    """What ``count_of_nodes`` was when it was made. An accumulator has no number."""
    node = C._current_autograd_node()
    return None if node is None or hasattr(node, "variable") else node._sequence_nr()


def is_transforming() -> bool:
    """Under ``torch.func`` or forward-mode AD, where a custom op would fail, or drop its tangents."""
    return C._are_functorch_transforms_active() or in_forward_mode()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def can_push_saved_tensor_hooks() -> bool:
    """False where other hooks are active (checkpointing), or hooks are forbidden (``torch.func``)."""
    return current_pack_hook() is None and C._autograd._saved_tensors_hooks_is_enabled()


def current_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


def current_pack_hook() -> object:
    hooks = current_saved_tensor_hooks()
    return None if hooks is None else hooks[0]


def is_checkpointing() -> bool:
    """Whether the saved-tensor hooks are those of a checkpoint, or of its recomputation."""
    return getattr(current_pack_hook(), "__module__", None) == "torch.utils.checkpoint"


push_saved_tensor_hooks = C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = C._autograd._pop_saved_tensors_default_hooks
