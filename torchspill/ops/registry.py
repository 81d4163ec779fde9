"""Defines ops in ``torch.ops.torchspill``."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("torchspill", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """``run`` serves every device. ``fake`` gives only shapes. Without ``backward``, results have no gradient.

    Not ``torch.library.custom_op``, whose first call imports the compiler: seconds, and 100 MiB of RSS.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchspill, name).default
    torch.library.register_fake(op, fake, lib=_library)
    if backward is None:
        save, backward = _mark_constant, _no_backward
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
    return op


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    """An op that is made of other ops, and that ``run_decompositions`` replaces with them."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.torchspill, name).default


def _mark_constant(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = len(inputs)
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))


def _no_backward(ctx: Any, *_: object) -> tuple[None, ...]:
    return (None,) * ctx.inputs  # type: ignore[no-any-return]
