"""Every private torch API that torchspill uses, under names that say what they are for."""

import contextlib
import enum
import functools
import inspect
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad
from torch.utils import _pytree

from torchspill._imports import when_imported

_C: Any = torch._C
_Key = _C.DispatchKey
CPU = torch.device("cpu")

Op: TypeAlias = torch._ops.OpOverload
Function = TypeVar("Function", bound=Callable[..., Any])

# --- Wrapper tensors ---

no_torch_function = _C._disabled_torch_function_impl
make_wrapper: Any = Tensor._make_wrapper_subclass
without_subclass_functions = _C.DisableTorchFunctionSubclass
without_torch_function = _C.DisableTorchFunction
any_autocast = _C._is_any_autocast_enabled
without_dispatch = _C._DisableTorchDispatch
own_storage: Callable[[Tensor], UntypedStorage] = _C.TensorBase.untyped_storage
get_data: Callable[[Tensor], Tensor] = _C.TensorBase.data.__get__
set_data: Callable[[Tensor, Tensor], None] = _C.TensorBase.data.__set__
set_conj: Callable[[Tensor, bool], None] = _C._set_conj
set_neg: Callable[[Tensor, bool], None] = _C._set_neg
forbid_data_pointer: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr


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
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# as_class(cls, tensor, requires_grad=False) is a tensor of that class, with the same storage and layout.
as_class: Callable[..., Any] = Tensor._make_subclass


def storage_at(address: int, nbytes: int, owner: object = None, device: torch.device = CPU) -> UntypedStorage:
    """A storage over memory that it does not own. It keeps ``owner`` alive, and so do its tensors."""
    storage = _C._construct_storage_from_data_pointer(address, device, nbytes)
    storage.owner = owner
    return storage  # type: ignore[no-any-return]


storage_id: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")


def storage_is_held(holder: object, name: str) -> bool:
    """Whether the storage in this attribute has a tensor, or is referred to from anywhere else."""
    # The two references are the attribute and the argument. A variable here would be a third.
    return (
        sys.getrefcount(getattr(holder, name)) > 2 or _C._storage_Use_Count(getattr(holder, name)._cdata) > 1
    )


def borrows_its_memory(storage: UntypedStorage) -> bool:
    """Whether the memory belongs to something that torch cannot see, such as an array or a file."""
    if storage.is_shared():
        return True
    if storage.resizable() or not storage.nbytes() or hasattr(storage, "owner"):
        return False
    # torch.load's storages cannot be resized either. But only torch's own memory can be copied on write.
    tensor = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return True
    tensor.data_ptr()  # Takes the memory back from the clone, which has gone, with no copy.
    return False


def _bits_of(*keys: Any) -> int:
    return functools.reduce(operator.or_, map(_C.DispatchKeySet, keys)).raw_repr()  # type: ignore[no-any-return]


_keys_of = _C._dispatch_keys
_ORDINARY_ON_THE_CPU = _bits_of(_Key.CPU, _Key.ADInplaceOrView, _Key.AutogradCPU, _Key.AutocastCPU)
_WRAPPER_ON_THE_CPU = _bits_of(_Key.CPU, _Key.ADInplaceOrView, _Key.AutogradCPU, _Key.BackendSelect)
_WRAPPER_ON_THE_CPU |= _bits_of(_Key.Python, _Key.PythonTLSSnapshot)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is only a layout over memory: not sparse, nested, lazy, meta, or a wrapper."""
    return _keys_of(tensor).raw_repr() == _ORDINARY_ON_THE_CPU or (
        not tensor.is_meta
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._python_dispatch)  # type: ignore[attr-defined]
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor())
        and _C._has_storage(tensor)
    )


def is_marked_parameter(tensor: Tensor) -> bool:
    return bool(tensor.__dict__.get("_is_param", False))


def called_by_parameter_constructor() -> bool:
    """Of the calling function. ``Parameter(t)`` insists that ``t.detach()`` has the class of ``t``."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def called_to_flatten_an_rnn() -> bool:
    """Of the calling function, through its decorators and a comprehension."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 8)
    return any(frame.f_code is torch.nn.RNNBase.flatten_parameters.__code__ for frame, _ in frames)


_GO_BETWEENS = ("torchspill.memory.", __name__, "torch._compile", "torch._dynamo.eval_frame", "torch._tensor")


def calling_module() -> str:
    """The name of the module whose code called a paged tensor's method."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((name for name in names if not name.startswith(_GO_BETWEENS)), "")


def on_data_assignment(callback: Callable[[Tensor, Tensor], None]) -> object:
    """Calls ``callback(a, b)`` before ``a.data = b`` if either is a wrapper, while the result lives.

    torch tells only ``a`` of the assignment, but it first asks an op whether the two are compatible, and
    only wrappers carry the dispatch key that is taken here.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        callback(target, source)
        return bool(op._op_dk(_Key.CompositeImplicitAutograd, target, source))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot")
    return library


def intercept_for_wrappers(op: Op, handler: Callable[..., Any]) -> object:
    """While the result lives, ``handler(is_plain, args, kwargs)`` gets the op before autograd does.

    That is only if an operand is of some wrapper subclass, or a mode is active: others lack the key. It may
    return NotImplemented. ``is_plain`` says that only autograd, on the CPU, is to see the op.
    """
    library, usual = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(op, "PythonTLSSnapshot")

    @never_compiled_unless_inlined
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (keys.raw_repr() & ~_WRAPPER_ON_THE_CPU or count_dispatch_modes() or in_forward_mode())
        result = handler(is_plain, args, kwargs)
        return usual.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)
    return library


def before_to_dlpack(convert: Callable[[Any], Any]) -> None:
    """It reads the address in C++, with no hook. So it is replaced, in each module that has imported it."""
    original = _C._to_dlpack

    @functools.wraps(original)
    def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
        return original(convert(data), *args, **kwargs)

    for module in list(sys.modules.values()):
        # Not vars(), which would wake a lazy module.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if names.get("to_dlpack") is original:
            names["to_dlpack"] = to_dlpack


map_only: Any = _pytree.tree_map_only


def accept_in_foreach(*classes: type) -> None:
    """torch picks its foreach kernels by exact type. Other kernels could give other bits."""
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    for supported in (in_optimizers, in_clipping):
        supported.extend(cls for cls in classes if cls not in supported)  # type: ignore[misc]


# --- Modules ---


def tensor_holders(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters, and its own buffers. Changing these runs no hook."""
    return module._parameters, module._buffers


tables_of = operator.attrgetter("_parameters", "_buffers", "_modules")
compiled_in_place = operator.attrgetter("_compiled_call_impl")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What ``module.to()`` does, for a conversion that leaves some tensors alone."""
    module._apply(convert)


# --- Identity ---


def other_holders(tensor: Tensor) -> int:
    """How many graph nodes, views and other C++ objects refer to the tensor."""
    return int(_C.TensorBase._use_count(tensor)) - 1


base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Makes ``tensor`` what ``other`` was, with its identity, attributes, weak references and hooks.

    ``torch.utils.swap_tensors`` refuses weakly referenced tensors, and silently disables hooks.
    """
    _C._autograd._unsafe_set_version_counter(*_versions_of(other, tensor))
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    # The hooks live in dicts on the Python object. Their setters attach them to the new contents.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(tensor, name)
        if hooks is not None:
            setattr(tensor, name, hooks)


def _versions_of(target: Tensor, source: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    if target.is_inference() or source.is_inference():
        return (), ()
    return (target,), (source._version,)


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


def post_accumulate_hooks(tensor: Tensor) -> list[Callable[..., None]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def remove_post_accumulate_hook(tensor: Tensor, hook: Callable[..., None]) -> None:
    hooks = tensor._post_accumulate_grad_hooks or {}
    for key in [key for key, value in hooks.items() if value is hook]:
        del hooks[key]


# --- Ops ---

_LAZY_KEYS = _C.DispatchKeySet(_Key.Conjugate) | _C.DispatchKeySet(_Key.Negative)
_LAZY_KEYS |= _C.DispatchKeySet(_Key.ZeroTensor)
_AUTOCAST_KEYS = _C.DispatchKeySet(_Key.AutocastCPU) | _C.DispatchKeySet(_Key.AutocastCUDA)
_AUTOCAST_KEYS |= _C.DispatchKeySet(_Key.AutocastPrivateUse1)


def as_in_a_kernel() -> contextlib.AbstractContextManager[None]:
    """``__torch_dispatch__`` switches lazy conjugation and negation off, but kernels rely on them."""
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_KEYS
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)  # type: ignore[no-any-return]


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's: they say whether autograd, autocast, modes and transforms see an op."""
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


def with_dispatch_keys(keys: tuple[Any, Any]) -> contextlib.AbstractContextManager[None]:
    return _C._ForceDispatchKeyGuard(*keys)  # type: ignore[no-any-return]


@contextlib.contextmanager
def with_callers_autocast() -> Iterator[None]:
    """Restores the autocast state that ``__torch_dispatch__`` switched off."""
    with _C._RestorePythonTLSSnapshot():
        enabled = _AUTOCAST_KEYS - _C._dispatch_tls_local_exclude_set()
    with _C._ForceDispatchKeyGuard(
        _C._dispatch_tls_local_include_set(),
        (_C._dispatch_tls_local_exclude_set() | _AUTOCAST_KEYS) - enabled,
    ):
        yield


@contextlib.contextmanager
def as_the_caller() -> Iterator[None]:
    """Restores all that ``__torch_dispatch__`` switched off, autograd included, if this is inside one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):
            stack.enter_context(_C._RestorePythonTLSSnapshot())
        yield


_PLAIN_KEYS = _C.DispatchKeySet(_Key.CPU) | _C.DispatchKeySet(_Key.AutocastCPU)
_PLAIN_KEYS |= _C.DispatchKeySet(_Key.CUDA) | _C.DispatchKeySet(_Key.AutocastCUDA)
_PLAIN_KEYS |= _C.DispatchKeySet(_Key.ADInplaceOrView) | _C.DispatchKeySet(_Key.AutogradCPU)
_SPECIAL_BITS = ~(_PLAIN_KEYS | _C.DispatchKeySet(_Key.BackendSelect)).raw_repr()


def only_autograd_is_watching(operands: tuple[object, ...]) -> bool:
    """Whether they are plain tensors, with no mode, tracer, transform or profiler to see an op."""
    bits = _C._dispatch_tls_local_include_set().raw_repr()
    for operand in operands:
        if not isinstance(operand, Tensor):
            return False
        bits |= _C._dispatch_keys(operand).raw_repr()
    watched = bits & _SPECIAL_BITS or _C._has_torch_function(operands) or _C._autograd._profiler_enabled()
    return not watched and forward_ad._current_level < 0


any_requires_grad = _C._any_requires_grad


def kernel_of(op: Op) -> Callable[..., Any]:
    """Calls the op, without its Python frame."""
    return op._op  # type: ignore[no-any-return]


count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def schema(op: Op) -> Any:
    return op._schema


def declared_writes(op: Op) -> frozenset[str]:
    """The names of the arguments that the op's schema says it changes."""
    return frozenset(
        a.name for a in schema(op).arguments if a.alias_info is not None and a.alias_info.is_write
    )


def _has_kernel(op: Op, key: str) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


@functools.cache
def has_kernel_on(op: Op, device: torch.device) -> bool:
    return _has_kernel(op, _C._dispatch_key_for_device(device.type))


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
        _C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, is_marked),
        _C._SetExcludeDispatchKeyGuard(_Key.PythonTLSSnapshot, False),  # See intercept_for_wrappers.
    ):
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def run_foreach_slowly(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the loop of ordinary ops that CUDA's kernels fall back to."""
    return op._op_dk(_Key.CompositeExplicitAutograd, *args, **kwargs)


def bumps_versions_itself(op: Op) -> bool:
    return _has_kernel(op, "ADInplaceOrView")


version: Callable[[Tensor], int] = operator.attrgetter("_version")


def unbox_work(result: object) -> Any:
    """The ``Work`` among a collective's results, or None."""
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject):
            return torch.distributed.Work.unbox(item)
    return None


int8_product: Callable[[Tensor, Tensor], Tensor] = torch._int_mm


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


# --- Compiling, tracing and profiling ---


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


def after_each_op(callback: Callable[[Any], None]) -> contextlib.AbstractContextManager[Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            callback(result := op(*args, **(kwargs or {})))
            return result

    return Mode()


is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
# Unlike record_function, it is no op, so no mode sees it.
profiler_range: Callable[[str], contextlib.AbstractContextManager[Any]] = _C._profiler._RecordFunctionFast


# --- TorchScript ---

# A loaded script may hold objects of its own classes, which cannot be handed to Python.
_unless_python_lacks_a_class = contextlib.suppress(RuntimeError)


def before_a_script_saves(check: Callable[[str | None, Tensor], None]) -> None:
    """Calls ``check(name, tensor)`` for the tensors of each script that is saved. A constant has no name.

    The savers have no hook, and ignore ``forbid_data_pointer``, so they are wrapped.
    """

    def checked(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def call(*args: Any, **kwargs: Any) -> Any:
            for script in (arg for arg in args if isinstance(arg, _C.ScriptModule | _C.ScriptFunction)):
                for name, value in _held_by(script):
                    for tensor in _tensors_within(value):
                        check(name, tensor)
            return save(*args, **kwargs)

        return call

    for owner, names in (
        (_C.ScriptModule, ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")),
        (_C.ScriptFunction, ("save", "save_to_buffer")),
        (_C.ScriptModuleSerializer, ("serialize",)),
        (_C, ("_save_jit_module", "_save_jit_module_to_bytes")),
    ):
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, checked(getattr(owner, name)))


def _held_by(script: Any, prefix: str = "") -> Iterator[tuple[str | None, Any]]:
    functions = [script]
    if isinstance(script, _C.ScriptModule):
        functions = [script._get_method(name) for name in script._method_names()]
        for name, child in _C.ModuleDict(script).items():
            yield from _held_by(child, f"{prefix}{name}.")
        attributes = [*_C.ParameterDict(script).items(), *_C.BufferDict(script).items()]
        with _unless_python_lacks_a_class:
            attributes = _C._jit_debug_module_iterators(script)["named_attributes"]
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


# --- Autograd ---


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1  # type: ignore[no-any-return]


def is_being_compiled() -> bool:
    """Unlike ``is_compiling``, also while torch 2.11 inspects a function's inputs."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_making_a_graph() -> bool:
    """Under ``make_fx``, which follows each tensor by its identity."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_faking() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def accept_in_make_fx(*classes: type) -> None:
    """It leaves other subclasses to trace themselves, and would record the real memory of one moment."""

    def install() -> None:
        from torch.fx.experimental import proxy_tensor

        proxy_tensor.HANDLED_TYPES += classes  # type: ignore[assignment]

    when_imported("torch.fx.experimental.proxy_tensor", install)


def is_transforming() -> bool:
    """Under ``torch.func`` or forward-mode AD, where a custom op would fail, or drop its tangents."""
    return _C._are_functorch_transforms_active() or in_forward_mode()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def can_push_saved_tensor_hooks() -> bool:
    """False where other hooks are active (checkpointing), or hooks are forbidden (``torch.func``)."""
    return current_pack_hook() is None and _C._autograd._saved_tensors_hooks_is_enabled()


def current_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


def current_pack_hook() -> object:
    hooks = current_saved_tensor_hooks()
    return None if hooks is None else hooks[0]


def before_saved_tensor_hooks_are_forbidden(callback: Callable[[], None]) -> None:
    forbid = _C._autograd._saved_tensors_hooks_disable

    @functools.wraps(forbid)
    def call(error_message: str, fail_if_non_empty: bool = True) -> None:
        if fail_if_non_empty:
            callback()
        forbid(error_message, fail_if_non_empty)

    _C._autograd._saved_tensors_hooks_disable = call


push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks


# --- Distributed. None of it imports torch.distributed's packages: if they are in use, they are loaded. ---


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Tensor) -> Tensor:
    """The very tensor that a DTensor holds, or any other tensor itself."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined,no-any-return]


def set_local_part(tensor: Tensor, local: Tensor) -> None:
    tensor._local_tensor = local  # type: ignore[attr-defined]


def local_boxes(tensor: Any) -> list[tuple[tuple[int, ...], Tensor]]:
    """The parts of a DTensor that this rank has, with their offsets in the whole."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    return [
        (tuple(box.offsets), tensor.__get_tensor_shard__(MetadataIndex("", box.offsets, index)))
        for index, box in enumerate(tensor.__create_chunk_list__())
    ]


def checkpoint_location(file: str, offset: int, length: int) -> object:
    """How torch.distributed.checkpoint's metadata says where an item is."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def run_cpu_kernel(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a kernel that is written in Python, and so can take wrappers."""
    return op._op_dk(_Key.CPU, *args, **kwargs)


def wait_for_functional_collective(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def fsdp_records() -> Iterator[tuple[Any, Any]]:
    """FSDP2's record of each parameter that it has sharded in this process, with the record's group."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    for state in dict.fromkeys(reference() for reference in list(registry.values())):
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        yield from ((record, group) for group in filter(None, groups) for record in group.fsdp_params)


def fsdp_owner(record: Any) -> tuple[torch.nn.Module, str]:
    """The module that has the parameter, and the parameter's fullest known name."""
    return record._module_info.module, record._param_fqn or record._module_info.param_name


def called_by_fsdp() -> bool:
    """Of the function whose ``__torch_function__`` handler is calling."""
    return sys._getframe(3).f_globals.get("__name__", "").startswith("torch.distributed.fsdp")  # type: ignore[no-any-return]


def fsdp_reduces_gradients(group: Any) -> bool:
    return group.reduce_grads  # type: ignore[no-any-return]


def fsdp_shard(record: Any) -> tuple[Tensor, Tensor]:
    """The sharded parameter, and the flat, padded alias of its local part."""
    return record.sharded_param, record._sharded_param_data


def fsdp_gathered(record: Any) -> Tensor | None:
    return getattr(record, "_unsharded_param", None)


def keep_fsdp_shard_if(record: Any, is_intact: Callable[[Tensor, Tensor], bool]) -> None:
    """FSDP2 copies a shard unless its address shows that it is still padded, and then aliases go stale."""

    def reset_unless_intact() -> None:
        parameter = getattr(record._module_info.module, record._module_info.param_name)
        if parameter is record.sharded_param and is_intact(
            parameter._local_tensor, record._sharded_param_data
        ):
            record._sharding_spec = parameter._spec
        else:
            type(record).reset_sharded_param(record)

    record.reset_sharded_param = reset_unless_intact


def ddp_is_unused(ddp: Any) -> bool:
    """Whether its reducer holds nothing that a new one would lack: no order of buckets, group or hook."""
    logged = ddp._get_ddp_logging_data()
    special = logged.get("comm_hook") or ddp.mixed_precision is not None or ddp._use_python_reducer
    special = (
        special or ddp._delay_all_reduce_params or ddp.process_group is not torch.distributed.group.WORLD
    )
    return not (ddp._lazy_init_ran or special)


@contextlib.contextmanager
def ddp_without_reducer(ddp: Any) -> Iterator[None]:
    """A reducer holds the parameters' contents from when it was made, so it is made again afterwards."""
    state = ddp.__getstate__()
    ddp.reducer = ddp.logger = None
    try:
        yield
    finally:
        ddp.__setstate__(state)
