"""``activations("int8")``: whether products round their input, and how."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill.errors import OptionError
from torchspill.ops.quantized.codes import round_half_away

# Mirrored in ops/csrc/cpu/int8/strips.h.
_BLOCK, _LARGEST = 32, 127

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class _Entry:
    rounded_before: bool
    #: The backward pass in which it was made, and how many autograd nodes there were.
    backward: int
    nodes: int
    has_products: bool = False


class _State(threading.local):
    def __init__(self) -> None:
        self.rounds = False
        self.entries: list[_Entry] = []


_state = _State()


class _Activations:
    def __init__(self, rounds: bool) -> None:
        self._rounds = rounds

    def __call__(self, function: _Function) -> _Function:
        return private.decorated(function, self)

    @private.never_compiled
    def __enter__(self) -> None:
        _keep_for_recomputation()  # A checkpoint that is under way began outside this.
        _state.entries.append(_Entry(_state.rounds, private.running_backward(), private.count_of_nodes()))
        _state.rounds = self._rounds

    @private.never_compiled
    def __exit__(self, *_: object) -> None:
        _state.rounds = _state.entries.pop().rounded_before


def activations(kind: str | None) -> _Activations:
    """A context, or a decorator, in which this thread's products with GGML's blocks round their input.

    It changes the results. A product that begins in it also rounds in its backward pass, and when a
    checkpoint recomputes it.

    Args:
        kind: "int8", or None to leave inputs as they are.
    """
    if kind is not None and not (isinstance(kind, str) and kind.strip().lower() == "int8"):
        raise OptionError(f'activations takes "int8", or None to round nothing, not {kind!r}.')
    return _Activations(kind is not None)


def again(rounds: bool) -> contextlib.AbstractContextManager[None]:
    """To compute as when ``rounds_input`` said so."""
    return _Activations(rounds) if rounds or _state.entries else contextlib.nullcontext()


def rounds_input() -> bool:
    if not _state.rounds or torch.compiler.is_dynamo_compiling():
        return _state.rounds
    # A backward pass that is called in the context may recompute what began before it.
    entry, node = _state.entries[-1], private.number_of_running_node()
    if node is None or private.running_backward() == entry.backward:
        return True
    # Each thread numbers its own nodes, so a high number alone may be another's.
    return entry.has_products and entry.nodes <= node < private.count_of_nodes()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For a product that is met below autograd, whose backward pass could not be told to round."""
    before = _state.rounds, _state.entries
    _state.rounds, _state.entries = False, []
    try:
        yield
    finally:
        _state.rounds, _state.entries = before


def note_product() -> None:
    """For a product's kernel to call, since a compiled graph runs nothing else."""
    if _state.entries:
        for entry in _state.entries:
            entry.has_products |= entry.backward == private.running_backward()
        _keep_for_recomputation()


def _keep_for_recomputation() -> None:
    private.recompute_under(lambda: _Activations(rounds_input()))


def rounded(x: Tensor) -> Tensor:
    """In float32, the values that the integer kernels multiply. A gradient passes straight through."""
    values, width = x.float(), x.shape[-1]
    blocks = functional.pad(values.detach(), (0, -width % _BLOCK)).unflatten(
        -1, (-(-width // _BLOCK), _BLOCK)
    )
    # CUDA divides by a number by multiplying by its reciprocal.
    steps = blocks.abs().amax(-1, keepdim=True) / blocks.new_full((), _LARGEST)
    nearest = (round_half_away(blocks / steps, _LARGEST) * steps).flatten(-2)[..., :width]
    return nearest + (values - values.detach()) if private.is_transforming() else nearest
