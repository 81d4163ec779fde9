"""The process-wide hooks through which managers hear of their modules and optimizers.

Hooks on the modules themselves would be pickled and copied with the model, and would switch off
TransformerEncoderLayer's fast path, which changes its bits.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchspill import _torch as private
from torchspill.memory.attach import extensions


class Listener(Protocol):
    owner: weakref.ref[Any]

    def before_forward(self, module: nn.Module) -> None: ...
    def after_forward(self, module: nn.Module) -> None: ...
    def around_optimizer_step(self, optimizer: torch.optim.Optimizer, *, after: bool) -> None: ...
    def adopt_now(self, models: list[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None: ...
    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor) -> None: ...
    def on_buffer(self, module: nn.Module, name: str, buffer: Tensor) -> None: ...
    def on_submodule(self, submodule: nn.Module) -> None: ...


Built: TypeAlias = weakref.WeakValueDictionary[int, nn.Module]

_lock = threading.RLock()
_handles: list[RemovableHandle] = []
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
# By id, since a module may define equality.
# An entry keeps its listener's owner alive while its module lives.
_by_module: dict[int, tuple[weakref.ref[nn.Module], Listener, object]] = {}
_building = threading.local()
# Gives the listener for modules that have none, if there is one for this process.
_for_the_rest: list[Callable[[], Listener | None]] = []
_is_compiling = torch.compiler.is_compiling


def add(listener: Listener) -> None:
    with _lock:
        _listeners.add(listener)
        extensions.install()
    _install()


def give_the_rest_to(listener: Callable[[], Listener | None]) -> None:
    """From now on, it gets each module that is given a parameter, or is called with some."""
    _for_the_rest.append(listener)
    _install()


def _claim(module: nn.Module) -> Listener | None:
    if (listener := _for_the_rest[0]()) is not None:
        watch(module, listener)
    return listener


def _install() -> None:
    with _lock:
        if not _handles:
            _handles.extend(
                [
                    module_hooks.register_module_forward_pre_hook(_before_forward),
                    module_hooks.register_module_forward_hook(_after_forward, always_call=True),
                    module_hooks.register_module_parameter_registration_hook(_on_parameter),
                    module_hooks.register_module_buffer_registration_hook(_on_buffer),
                    module_hooks.register_module_module_registration_hook(_on_submodule),
                    register_optimizer_step_pre_hook(_before_step),
                    register_optimizer_step_post_hook(_after_step),
                ]
            )


def remove(listener: Listener) -> None:
    with _lock:
        _listeners.discard(listener)
        for key, entry in _by_module.copy().items():
            if entry[1] is listener:
                _by_module.pop(key, None)
        _uninstall_if_unused()


def _uninstall_if_unused() -> None:
    """Never from a finalizer, which could run while torch iterates over these very hooks."""
    with _lock:
        while _handles and not (_listeners or _for_the_rest):
            _handles.pop().remove()


def watch(module: nn.Module, listener: Listener) -> None:
    key = id(module)
    if key not in _by_module:
        forget = functools.partial(_by_module.pop, key)
        _by_module[key] = (weakref.ref(module, forget), listener, listener.owner())


def is_watched(listener: Listener, module: nn.Module) -> bool:
    return _listener_of(module) is listener


def adopt_now(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer] = ()) -> None:
    """Pages what has joined a managed model, without waiting for its next call."""
    for listener in dict.fromkeys(filter(None, map(_listener_of, model.modules()))):
        listener.adopt_now(list(_outermost_of(model, listener)), optimizers)


def _outermost_of(module: nn.Module, listener: Listener) -> Iterator[nn.Module]:
    if _listener_of(module) is listener:
        yield module
    else:
        for child in module.children():
            yield from _outermost_of(child, listener)


@contextmanager
def building(listener: Listener) -> Iterator[Built]:
    """Modules that this thread builds in the meantime belong to ``listener``."""
    built: Built = weakref.WeakValueDictionary()
    previous, _building.now = getattr(_building, "now", None), (listener, built)
    try:
        yield built
    finally:
        _building.now = previous


def outermost(built: Built) -> list[nn.Module]:
    modules = list(built.values())
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _listener_of(module: nn.Module) -> Listener | None:
    entry = _by_module.get(id(module))
    return None if entry is None else entry[1]


def _listener_or_builder_of(module: nn.Module) -> Listener | None:
    if (now := getattr(_building, "now", None)) is not None:
        builder, built = now
        watch(module, builder)
        built[id(module)] = module
    return _listener_of(module)


@private.never_compiled_unless_inlined
def _before_forward(module: nn.Module, args: Any) -> None:
    if _is_compiling():  # A hook that is traced would break the graphs of unmanaged models.
        return
    if (entry := _by_module.get(id(module))) is not None:
        entry[1].before_forward(module)
    elif _for_the_rest:
        if next(module.parameters(), None) is not None and (listener := _claim(module)) is not None:
            listener.before_forward(module)
    elif not _listeners:
        _uninstall_if_unused()


@private.never_compiled_unless_inlined
def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if not _is_compiling() and (entry := _by_module.get(id(module))) is not None:
        entry[1].after_forward(module)


def _on_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    # It changes the parameter in place. Returning another would break ties.
    if parameter is None:
        return
    listener = _listener_or_builder_of(module)
    if (
        listener is None
        and _for_the_rest
        and not (_is_compiling() or isinstance(module, torch.jit.ScriptModule))
    ):
        listener = _claim(module)
    if listener is not None:
        listener.on_parameter(module, name, parameter)


def _on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if buffer is not None and (listener := _listener_or_builder_of(module)) is not None:
        listener.on_buffer(module, name, buffer)


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if submodule is not None and (listener := _listener_or_builder_of(module)) is not None:
        listener.on_submodule(submodule)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for listener in [] if torch.compiler.is_compiling() else list(_listeners):
        listener.around_optimizer_step(optimizer, after=False)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for listener in [] if torch.compiler.is_compiling() else list(_listeners):
        listener.around_optimizer_step(optimizer, after=True)
