"""Carries a context into a checkpoint's recomputation, as torch does only for autocast and the RNG."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction

from torchspill._torch.autograd import (
    current_saved_tensor_hooks,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
)
from torchspill._torch.base import C

_MARK = "_torchspill_context"


def recompute_under(make_context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Each checkpoint that is under way, and has no context yet, will recompute in a reusable one."""
    for frame in _checkpoint_frames():
        if _MARK not in vars(frame):
            context = vars(frame)[_MARK] = make_context()
            frame.recompute_fn = functools.partial(_call_under, context, frame.recompute_fn)
    for node in _nodes_in_forward():
        if _MARK not in vars(node):
            context = vars(node)[_MARK] = make_context()
            for name in ("apply", "apply_boxed"):  # The engine looks these up on the instance.
                if method := getattr(type(node), name, None):
                    vars(node)[name] = functools.partial(
                        _call_method_under, context, method, weakref.ref(node)
                    )


def _call_under(context: AbstractContextManager[Any], function: Callable[..., Any], *args: Any) -> Any:
    with context:
        return function(*args)


def _call_method_under(context: Any, method: Callable[..., Any], node: Callable[[], Any], *args: Any) -> Any:
    return _call_under(context, method, node(), *args)


def _checkpoint_frames() -> list[Any]:
    """Of the checkpoints that are not reentrant. Only the top of the stack of hooks can be read."""
    stack = []
    try:
        while (hooks := current_saved_tensor_hooks()) is not None:
            stack.append(hooks)
            pop_saved_tensor_hooks()
    finally:
        for hooks in reversed(stack):
            push_saved_tensor_hooks(*hooks)
    return [
        cell.cell_contents
        for pack, _ in stack
        if inspect.isfunction(pack) and pack.__module__ == "torch.utils.checkpoint"
        for cell in pack.__closure__ or ()
        if hasattr(cell.cell_contents, "recompute_fn")
    ]


def _nodes_in_forward() -> Iterator[Any]:
    """Of the autograd functions whose ``forward`` is running, as a reentrant checkpoint's is."""
    if C._is_fwd_grad_enabled():  # Any ``forward`` switches it off.
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # traceback.walk_stack would work out each line's number.
        code = frame.f_code
        # Not a module's: before Python 3.13, reading a frame's locals keeps their values alive.
        if code.co_name == "forward" and code.co_argcount and (name := code.co_varnames[0]) != "self":
            node = frame.f_locals.get(name)
            if isinstance(node, BackwardCFunction):
                yield node
        frame = frame.f_back
