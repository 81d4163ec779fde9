"""Defines ops in ``torch.ops.torchspill``."""

from collections.abc import Callable
from typing import Any

import torch

from torchspill import _torch as private
from torchspill.errors import TorchspillError

_library = torch.library.Library("torchspill", "FRAGMENT")


def is_plain(*operands: object) -> bool:
    """Whether an op on these may skip the dispatcher, which costs as much as a small kernel."""
    return not torch.compiler.is_compiling() and private.only_autograd_is_watching(operands)


class Op:
    """``run`` serves every device. ``fake`` gives only shapes. Without ``backward``, results are constants.
    ``transformable`` is the op in differentiable PyTorch, for ``torch.func`` and forward-mode AD.

    Not ``torch.library.custom_op``, whose first call imports the compiler, which takes seconds.
    """

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        transformable: Callable[..., Any] | None = None,
    ) -> None:
        name, has_derivatives = schema.partition("(")[0], backward is not None

        def run_unless_tangents(*arguments: Any) -> Any:
            if has_derivatives and private.in_forward_mode():  # torch would drop them.
                raise TorchspillError(
                    f"The op torchspill::{name} has no forward-mode derivative. Use reverse mode or, for an "
                    "exported graph, the model that it came from."
                )
            return run(*arguments)

        if backward is None:
            save, backward = _mark_constant, _no_backward
        self.dispatched = _define(schema, run_unless_tangents, "CompositeExplicitAutograd")
        torch.library.register_fake(self.dispatched, fake, lib=_library)
        torch.library.register_autograd(self.dispatched, backward, setup_context=save, lib=_library)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = run(*arguments)
            if save is not None:
                save(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function: Any = type(name, (torch.autograd.Function,), methods)
        self._run, self._transformable = run, transformable

    def __call__(self, *arguments: Any) -> Any:
        if is_plain(*[argument for argument in arguments if isinstance(argument, torch.Tensor)]):
            return self.directly(*arguments)
        if self._transformable is not None and private.is_transforming():
            return self._transformable(*arguments)
        return self.dispatched(*arguments)

    def directly(self, *arguments: Any) -> Any:
        """For operands that are ``is_plain``."""
        if torch.is_grad_enabled() and private.any_requires_grad(*arguments):
            return self._function.apply(*arguments)
        return self._run(*arguments)


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    """An op that is made of other ops, and that ``run_decompositions`` replaces with them."""
    return _define(schema, run, "CompositeImplicitAutograd")


def _define(schema: str, run: Callable[..., Any], dispatch_key: str) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, dispatch_key)
    return getattr(torch.ops.torchspill, name).default


def _mark_constant(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = len(inputs)
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))


def _no_backward(ctx: Any, *_: object) -> tuple[None, ...]:
    return (None,) * ctx.inputs  # type: ignore[no-any-return]
