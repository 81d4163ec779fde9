"""Compiling, tracing and profiling."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

from torchspill._torch.base import C, Function


def never_compiled(function: Function) -> Function:
    """Hides a function, and what it calls, from ``torch.compile``, without importing the compiler."""
    hidden = torch._disable_dynamo(function)  # Imports the compiler when it is first called.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # Or the compiler would try this frame itself, wherever it lets code run eagerly.
    return cast(Function, never_compiled_unless_inlined(call))


def never_compiled_unless_inlined(function: Function) -> Function:
    """Like ``never_compiled``, at no cost, but the compiler may trace into it from a caller."""
    frames = C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What ``module.compile()`` or ``torch.compile(module)`` made."""
    return vars(module).get(_compiled_attribute(module))


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """torch leaves it out of copies and pickles."""
    vars(module)[_compiled_attribute(module)] = call


def is_one_functional_graph(call: Callable[..., Any]) -> bool:
    """Whether it was compiled with fullgraph=True, by a backend that records its writes. If in doubt, no."""
    while inspect.isfunction(call):
        context = inspect.getclosurevars(call).nonlocals.get("self")
        if hasattr(context, "callback"):
            backend = context.callback  # type: ignore[union-attr]
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            is_functional = getattr(backend, "compiler_name", None) in ("inductor", "aot_eager")
            return is_functional and getattr(context, "fullgraph", False)
        call = getattr(call, "__wrapped__", None)  # type: ignore[assignment]
    return False


def compiler_is_off() -> bool:
    from torch._dynamo import eval_frame

    return eval_frame._stance.stance == "force_eager"


def _compiled_attribute(module: torch.nn.Module) -> str:
    return "forward" if "_orig_mod" in module._modules else "_compiled_call_impl"


def compiles_its_update(optimizer: torch.optim.Optimizer) -> bool:
    """torchao's optimizers compile a function of each parameter, and allow no graph break."""
    return (
        any(cls.__module__ == "torchao.optim.adam" for cls in type(optimizer).__mro__)
        and not compiler_is_off()
    )


def fake_tensor_mode() -> contextlib.AbstractContextManager[Any]:
    """Tensors have a device, and no values."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def around_each_op(run: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Each op is run as ``run(op, args, kwargs)``."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(op, args, kwargs or {})

    return Mode()


is_profiling: Callable[[], bool] = C._autograd._profiler_enabled
# Unlike record_function, it is no op, so no mode sees it.
profiler_range: Callable[[str], contextlib.AbstractContextManager[Any]] = C._profiler._RecordFunctionFast


def is_being_compiled() -> bool:
    """Unlike ``is_compiling``, also while torch 2.11 inspects a function's inputs."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def graph_break_at(op: Any) -> Exception:
    """To raise from an op that the compiler is trying on fake tensors. The op then runs eagerly."""
    from torch._subclasses.fake_tensor import DataDependentOutputException

    return DataDependentOutputException(op)


def is_making_a_graph() -> bool:
    """Under ``make_fx``, which follows each tensor by its identity."""
    return C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY) is not None


def is_faking() -> bool:
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is not None
