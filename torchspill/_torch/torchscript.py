"""TorchScript's savers."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from torchspill._torch.base import C

# A loaded script may hold objects of its own classes, which cannot be handed to Python.
_unless_python_lacks_a_class = contextlib.suppress(RuntimeError)


def before_a_script_saves(check: Callable[[str | None, Tensor], None]) -> None:
    """Calls ``check(name, tensor)`` for the tensors of each script that is saved. A constant has no name.

    The savers have no hook, and ignore ``forbid_data_pointer``, so they are wrapped.
    """

    def checked(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def call(*args: Any, **kwargs: Any) -> Any:
            for script in (arg for arg in args if isinstance(arg, C.ScriptModule | C.ScriptFunction)):
                for name, value in _held_by(script):
                    for tensor in _tensors_within(value):
                        check(name, tensor)
            return save(*args, **kwargs)

        return call

    for owner, names in (
        (C.ScriptModule, ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")),
        (C.ScriptFunction, ("save", "save_to_buffer")),
        (C.ScriptModuleSerializer, ("serialize",)),
        (C, ("_save_jit_module", "_save_jit_module_to_bytes")),
    ):
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, checked(getattr(owner, name)))


def _held_by(script: Any, prefix: str = "") -> Iterator[tuple[str | None, Any]]:
    functions = [script]
    if isinstance(script, C.ScriptModule):
        functions = [script._get_method(name) for name in script._method_names()]
        for name, child in C.ModuleDict(script).items():
            yield from _held_by(child, f"{prefix}{name}.")
        attributes = [*C.ParameterDict(script).items(), *C.BufferDict(script).items()]
        with _unless_python_lacks_a_class:
            attributes = C._jit_debug_module_iterators(script)["named_attributes"]
        yield from ((prefix + name, value) for name, value in attributes)
    for function in functions:
        with _unless_python_lacks_a_class:
            yield from ((None, argument.default_value) for argument in function.schema.arguments)
        yield from ((None, constant) for constant in _constants_of(function.inlined_graph))


def _constants_of(graph_or_block: Any) -> Iterator[Any]:
    for node in graph_or_block.nodes():
        if node.kind() == "prim::Constant":
            with _unless_python_lacks_a_class:
                yield node.output().toIValue()
        for inner in (*node.blocks(), *([node.g("Subgraph")] if node.hasAttribute("Subgraph") else [])):
            yield from _constants_of(inner)


def _tensors_within(value: Any) -> Iterator[Tensor]:
    for leaf in _pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif not isinstance(leaf, enum.Enum) and hasattr(leaf, "__dict__"):
            yield from _tensors_within(vars(leaf))
