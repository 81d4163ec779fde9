"""Changes to torch, where it has no hook for a tensor subclass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspill._imports import replace_everywhere, when_imported
from torchspill._torch.autograd import in_forward_mode
from torchspill._torch.base import C, Key, Op, bits_of
from torchspill._torch.compiler import never_compiled_unless_inlined
from torchspill._torch.dispatch import count_dispatch_modes

_PLAIN_WRAPPER = bits_of(Key.CPU, Key.CUDA, Key.ADInplaceOrView, Key.AutogradCPU, Key.BackendSelect)
_PLAIN_WRAPPER |= bits_of(Key.Python, Key.PythonTLSSnapshot, Key.AutocastCPU, Key.AutocastCUDA)


def on_data_assignment(callback: Callable[[Tensor, Tensor], None]) -> object:
    """Calls ``callback(a, b)`` before ``a.data = b`` if either is a wrapper, while the result lives.

    torch tells only ``a`` of the assignment, but it first asks an op whether the two are compatible, and
    only wrappers carry the dispatch key that is taken here.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        callback(target, source)
        return bool(op._op_dk(Key.CompositeImplicitAutograd, target, source))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot")
    return library


def intercept_for_wrappers(op: Op, handler: Callable[..., Any]) -> object:
    """While the result lives, ``handler(is_plain, args, kwargs)`` gets the op before autograd does.

    That is only if an operand is of some wrapper subclass, or a mode is active: others lack the key. It may
    return NotImplemented. ``is_plain`` says that only autograd and autocast are to see the op.
    """
    library, usual = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(op, "PythonTLSSnapshot")

    @never_compiled_unless_inlined
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (keys.raw_repr() & ~_PLAIN_WRAPPER or count_dispatch_modes() or in_forward_mode())
        result = handler(is_plain, args, kwargs)
        return usual.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)
    return library


def around_custom_backward(around: Callable[..., Any]) -> None:
    """The engine runs the backward of each ``autograd.Function`` as ``around(backward, *args)``."""

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled_unless_inlined
        @functools.wraps(original)
        def apply(*args: Any) -> Any:
            return around(original, *args)

        return apply

    node_class = torch.autograd.function.BackwardCFunction
    for name in {"apply", "apply_boxed"} & vars(node_class).keys():
        setattr(node_class, name, wrapped(vars(node_class)[name]))


def around_step(optimizer: torch.optim.Optimizer, around: Callable[..., Any]) -> None:
    """Inside its hooks, its class's step runs as ``around(step, *args)``, from the one that has begun on.

    No hook runs when a step raises.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(print).__code__
    for cls in type(optimizer).__mro__:
        function = vars(cls).get("step")
        while function is not None and getattr(function, "__code__", None) is not hooked:
            function = getattr(function, "__wrapped__", None)
        if function is not None:
            cell = function.__closure__[hooked.co_freevars.index("func")]
            if getattr(cell.cell_contents, "func", None) is not around:
                cell.cell_contents = functools.partial(around, cell.cell_contents)


def before_to_dlpack(convert: Callable[[Any], Any]) -> None:
    """It reads the address in C++, with no hook. So it is replaced, in each module that has imported it."""
    original = C._to_dlpack

    @functools.wraps(original)
    def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
        return original(convert(data), *args, **kwargs)

    replace_everywhere(original, to_dlpack, but_in=C)


def make_subclasses_of(wrapper: type, make: Callable[..., Any]) -> None:
    """``Tensor._make_subclass`` refuses a wrapper. For one, ``make(cls, data, requires_grad)`` answers."""
    original = Tensor._make_subclass

    @functools.wraps(original)  # The compiler compares its signature with that of a twin of its own.
    def make_subclass(cls: type, data: Any, require_grad: bool = False, **options: Any) -> Any:
        if isinstance(data, wrapper) and (made := make(cls, data, require_grad)) is not None:
            return made
        return original(cls, data, require_grad, **options)

    Tensor._make_subclass = staticmethod(make_subclass)  # type: ignore[assignment,method-assign]


def accept_in_foreach(*classes: type) -> None:
    """torch picks its foreach kernels by exact type. Other kernels could give other bits."""
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    for supported in (in_optimizers, in_clipping):
        supported.extend(cls for cls in classes if cls not in supported)  # type: ignore[misc]


_WHOLE_GRAPH_OPS = ("flex_attention", "cond", "while_loop", "scan", "associative_scan", "map")


def trace_as_attribute_in_subgraphs(cls: type, attribute: str, on_write: Callable[[Any], None]) -> None:
    """In the functions that ``flex_attention``, ``cond`` and the like take, the compiler cannot break its
    graph at a tensor that it cannot trace. There it is given ``tensor.<attribute>`` instead, at each call.
    """

    def install() -> None:
        from torch._dynamo.source import AttrSource
        from torch._dynamo.variables.builder import VariableBuilder

        wrap = VariableBuilder._wrap

        def wrap_or_replace(builder: Any, value: Any) -> Any:
            if not (issubclass(type(value), cls) and _is_tracing_a_whole_graph_op(builder.tx.output)):
                return wrap(builder, value)
            source = AttrSource(builder.source, attribute)
            variable: Any = VariableBuilder(builder.tx, source)(getattr(value, attribute))
            fake = variable.as_proxy().node.meta["example_value"]
            before = 0 if fake.is_inference() else fake._version
            builder.tx.output.add_graph_finalizer(
                lambda _: None if fake.is_inference() or fake._version == before else on_write(value)
            )
            return variable

        VariableBuilder._wrap = wrap_or_replace  # type: ignore[method-assign,assignment]

    when_imported("torch._dynamo", install)


def _is_tracing_a_whole_graph_op(output: Any) -> bool:
    """Called by themselves, these ops compile a function of their own."""
    names = [name for name, _ in output.current_tracer.source_fn_stack]
    module = output.root_tx.f_globals.get("__name__", "")
    names += [module.rpartition(".")[2]] if module.startswith("torch.") else []
    return any(name.removesuffix("_impl") in _WHOLE_GRAPH_OPS for name in names)


def accept_in_make_fx(*classes: type) -> None:
    """It leaves other subclasses to trace themselves, and would record the real memory of one moment."""

    def install() -> None:
        from torch.fx.experimental import proxy_tensor

        proxy_tensor.HANDLED_TYPES += classes  # type: ignore[assignment]

    when_imported("torch.fx.experimental.proxy_tensor", install)


def before_saved_tensor_hooks_are_forbidden(callback: Callable[[], None]) -> None:
    forbid = C._autograd._saved_tensors_hooks_disable

    @functools.wraps(forbid)
    def call(error_message: str, fail_if_non_empty: bool = True) -> None:
        if fail_if_non_empty:
            callback()
        forbid(error_message, fail_if_non_empty)

    C._autograd._saved_tensors_hooks_disable = call
