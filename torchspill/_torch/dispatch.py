"""Ops, their schemas and the dispatcher's keys."""

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchspill._torch.base import C, Key, Op

_LAZY_KEYS = C.DispatchKeySet(Key.Conjugate) | C.DispatchKeySet(Key.Negative)
_LAZY_KEYS |= C.DispatchKeySet(Key.ZeroTensor)
_AUTOCAST_KEYS = C.DispatchKeySet(Key.AutocastCPU) | C.DispatchKeySet(Key.AutocastCUDA)
_AUTOCAST_KEYS |= C.DispatchKeySet(Key.AutocastPrivateUse1)


def as_in_a_kernel() -> contextlib.AbstractContextManager[None]:
    """``__torch_dispatch__`` switches lazy conjugation and negation off, but kernels rely on them."""
    excluded = C._dispatch_tls_local_exclude_set() - _LAZY_KEYS
    return C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), excluded)  # type: ignore[no-any-return]


_NO_WATCHERS = C.DispatchKeySet(Key.BackendSelect), _AUTOCAST_KEYS


@contextlib.contextmanager
def as_on_a_new_thread() -> Iterator[None]:
    """No mode, transform or autocast sees the ops inside."""
    with C._ForceDispatchKeyGuard(*_NO_WATCHERS), C.DisableTorchFunction():
        yield


def compute_on_this_thread_alone() -> None:
    """torch has only a setting for the whole process. OpenMP's is for each thread."""
    torch.get_num_threads()  # The first call on a thread would undo it.
    if (limit := getattr(ctypes.CDLL(None), "omp_set_num_threads", None)) is not None:
        limit(1)


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's: they say whether autograd, autocast, modes and transforms see an op."""
    return C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()


def with_dispatch_keys(keys: tuple[Any, Any]) -> contextlib.AbstractContextManager[None]:
    return C._ForceDispatchKeyGuard(*keys)  # type: ignore[no-any-return]


@contextlib.contextmanager
def with_callers_autocast() -> Iterator[None]:
    """Restores the autocast state that ``__torch_dispatch__`` switched off."""
    with C._RestorePythonTLSSnapshot():
        enabled = _AUTOCAST_KEYS - C._dispatch_tls_local_exclude_set()
    with C._ForceDispatchKeyGuard(
        C._dispatch_tls_local_include_set(),
        (C._dispatch_tls_local_exclude_set() | _AUTOCAST_KEYS) - enabled,
    ):
        yield


@contextlib.contextmanager
def as_the_caller() -> Iterator[None]:
    """Restores all that ``__torch_dispatch__`` switched off, autograd included, if this is inside one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):
            stack.enter_context(C._RestorePythonTLSSnapshot())
        yield


_PLAIN_KEYS = C.DispatchKeySet(Key.CPU) | C.DispatchKeySet(Key.AutocastCPU)
_PLAIN_KEYS |= C.DispatchKeySet(Key.CUDA) | C.DispatchKeySet(Key.AutocastCUDA)
_PLAIN_KEYS |= C.DispatchKeySet(Key.ADInplaceOrView) | C.DispatchKeySet(Key.AutogradCPU)
_SPECIAL_BITS = ~(_PLAIN_KEYS | C.DispatchKeySet(Key.BackendSelect)).raw_repr()


def only_autograd_is_watching(operands: tuple[object, ...]) -> bool:
    """Whether they are plain tensors, with no mode, tracer, transform or profiler to see an op."""
    bits = C._dispatch_tls_local_include_set().raw_repr()
    for operand in operands:
        if not isinstance(operand, Tensor):
            return False
        bits |= C._dispatch_keys(operand).raw_repr()
    watched = bits & _SPECIAL_BITS or C._has_torch_function(operands) or C._autograd._profiler_enabled()
    return not watched and forward_ad._current_level < 0


any_requires_grad = C._any_requires_grad


def kernel_of(op: Op) -> Callable[..., Any]:
    """Calls the op, without its Python frame."""
    return op._op  # type: ignore[no-any-return]


count_dispatch_modes: Callable[[], int] = C._len_torch_dispatch_stack


def schema(op: Op) -> Any:
    return op._schema


def declared_writes(op: Op) -> frozenset[str]:
    """The names of the arguments that the op's schema says it changes."""
    return frozenset(
        a.name for a in schema(op).arguments if a.alias_info is not None and a.alias_info.is_write
    )


def _has_kernel(op: Op, key: str) -> bool:
    name = op.name()
    return bool(C._dispatch_has_kernel(name) and C._dispatch_has_kernel_for_dispatch_key(name, key))


@functools.cache
def has_kernel_on(op: Op, device: torch.device) -> bool:
    return _has_kernel(op, C._dispatch_key_for_device(device.type))


def is_composite(op: Op) -> bool:
    """Whether the op is only ever run as a sequence of other ops."""
    return _has_kernel(op, "CompositeImplicitAutograd") and not (
        _has_kernel(op, "CPU") or _has_kernel(op, "CompositeExplicitAutograd")
    )


def run_composite(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the C++ sequence. ``op.decompose`` prefers a Python one, whose bits may differ."""
    # Its views keep requires_grad, by which matmul chooses how to multiply, and autocast sees its parts.
    on_gpu = any(isinstance(argument, Tensor) and argument.is_cuda for argument in args)
    was_cast = _has_kernel(op, "AutocastCUDA" if on_gpu else "AutocastCPU")
    autocast = contextlib.nullcontext() if was_cast else with_callers_autocast()
    # An op that is itself a view has been through that key, which will mark its results.
    is_marked = _has_kernel(op, "ADInplaceOrView")
    with (
        as_in_a_kernel(),
        autocast,
        C._SetExcludeDispatchKeyGuard(Key.ADInplaceOrView, is_marked),
        C._SetExcludeDispatchKeyGuard(Key.PythonTLSSnapshot, False),  # See intercept_for_wrappers.
    ):
        return op._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)


def run_python_kernel(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an op with one kernel for every device, which is written in Python and so can take wrappers."""
    return op.redispatch(C.DispatchKeySet(Key.CPU), *args, **kwargs)


def run_foreach_slowly(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the loop of ordinary ops that CUDA's kernels fall back to."""
    return op._op_dk(Key.CompositeExplicitAutograd, *args, **kwargs)


def bumps_versions_itself(op: Op) -> bool:
    return _has_kernel(op, "ADInplaceOrView")


version: Callable[[Tensor], int] = operator.attrgetter("_version")


def unbox_work(result: object) -> Any:
    """The ``Work`` among a collective's results, or None."""
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject):
            return torch.distributed.Work.unbox(item)
    return None


def op_name(function: object) -> str | None:
    """Such as "aten::mm", if it is an op or one of an op's overloads."""
    if isinstance(function, Op):
        function = function.overloadpacket
    return function._qualified_op_name if isinstance(function, torch._ops.OpOverloadPacket) else None


#: What ``functional.grouped_mm`` comes to, as a function and as an op.
GROUPED_PRODUCTS = (torch._grouped_mm, torch.ops.aten._grouped_mm.default)

int8_product: Callable[[Tensor, Tensor], Tensor] = torch._int_mm


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()
