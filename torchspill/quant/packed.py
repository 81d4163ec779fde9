"""What quantized tensors share: each looks like a frozen float tensor, and multiplies without expanding.

``F.linear``, ``matmul`` and ``addmm`` are caught as functions, before autocast would copy the weight. Code
that reaches a product another way is caught at the ops, as embeddings are. Other ops get a dequantized copy.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill import _torchscript
from torchspill.errors import OperandError, TorchspillError
from torchspill.quant import rounding
from torchspill.quant.origin import Origin, called_by
from torchspill.quant.pieces import Index, pieces
from torchspill.quant.read_only import run_on_stand_ins
from torchspill.quant.sharding import FSDP_CALLS, Shardable

aten = torch.ops.aten
_VALUES_AT_ONCE = 1 << 20
# Unrelated values lose less than this share of their change to rounding, even in Q2_K.
_TOLERATED_LOSS = 0.25


def _swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def wrapper(
    cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device, transposed: bool
) -> Any:
    """A tensor with no bytes, whose strides are those of a contiguous one, or of its transpose."""
    strides = None
    if transposed:
        strides = (*(math.prod(shape[dim:]) for dim in range(1, len(shape) - 1)), 1, shape[-2])
    tensor = private.make_wrapper(cls, shape, strides=strides, dtype=dtype, device=device)
    private.forbid_data_pointer(tensor)
    return tensor


class PackedTensor(Shardable, Tensor):
    """``_transposed`` swaps the last two dimensions of what is stored. The subclass's methods ignore it."""

    #: The attributes that hold its tensors, and then those that say how to read them.
    _PARTS: ClassVar[tuple[str, ...]]
    _SETTINGS: ClassVar[tuple[str, ...]]
    #: The dimension of each part that goes with the tensor's first.
    _ROW_DIMS: ClassVar[tuple[int, ...]]
    qdata: Tensor
    _transposed: bool
    _origin: Origin

    @classmethod
    def _wrapper(cls, shape: tuple[int, ...], dtype: torch.dtype, qdata: Tensor, transposed: bool) -> Self:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise OperandError(f"{cls.__name__}: dtype must be a floating-point dtype, not {dtype!r}.")
        if transposed and len(shape) < 2:
            raise OperandError(f"{cls.__name__}: only matrices can be transposed, not shape {list(shape)}.")
        self: Self = wrapper(cls, _swapped(shape) if transposed else shape, dtype, qdata.device, transposed)
        _torchscript.refuse_to_save(
            PackedTensor,
            "quantized. Load the state dict into an unquantized model, and script or trace that.",
        )
        self.qdata, self._transposed, self._origin = qdata, bool(transposed), Origin()
        return self

    # --- For subclasses, whose constructors take the parts, the settings, dtype and transposed ---

    @property
    def format(self) -> str:
        """The name that ``quantize_model`` knows it by."""
        raise NotImplementedError

    @property
    def _rows_in_a_byte(self) -> int:
        return 1

    def _blank(self, rows: int) -> Self:
        """Zeros, with this first dimension."""
        raise NotImplementedError

    def _product(self, x: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
        raise NotImplementedError

    def _grouped_product(self, x: Tensor, offs: Tensor) -> Tensor:
        """As ``grouped_mm``, with this stack on the right. It does not ignore ``_transposed``."""
        raise NotImplementedError

    def _decode(self, index: Index, dtype: torch.dtype) -> Tensor:
        """One of the ``pieces``, with a ``row_step`` of 2."""
        raise NotImplementedError

    def _gather(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def _encode_like(self, values: Tensor) -> "PackedTensor":
        raise NotImplementedError

    def _view(self, op: Any, args: tuple[Any, ...]) -> Tensor | None:
        """A selection or a slice that stays packed, if this one can. It splits no transposed matrix."""
        return None

    # --- Shared ---

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """An ordinary tensor with the values."""
        self._note(read=True)
        dense = self._decode((), dtype)
        return dense.mT if self._transposed else dense

    def matmul_t(self, lhs: Tensor) -> Tensor:
        """``lhs`` times this matrix's transpose."""
        return functional.linear(lhs, self)

    def parts(self) -> list[Tensor]:
        """The tensors that hold its bytes."""
        return [getattr(self, name) for name in self._PARTS]

    def _settings(self) -> list[Any]:
        return [getattr(self, name) for name in self._SETTINGS]

    def _map(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None, transpose: bool = False
    ) -> Self:
        arguments = *map(change, self.parts()), *self._settings()
        return self._passed_on(type(self)(*arguments, dtype or self.dtype, self._transposed != transpose))

    def _passed_on(self, derived: Self) -> Self:
        derived._origin = self._origin
        return derived

    def _note(self, *, read: bool) -> None:
        if not torch.compiler.is_compiling():
            self._origin.was_read = read

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """The compiler guards on the context, so it compiles again where products round otherwise."""
        return list(self._PARTS), (*self._settings(), self.dtype, self._transposed, rounding.rounds_input())

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any = None, *_: Any) -> Self:
        tensor = cls(*(parts[name] for name in cls._PARTS), *context[:-1])
        if shape is None or all(type(size) is int for size in shape):
            return tensor
        # The compiler looks for its own symbols in the shape, and not for expressions in those of the parts.
        symbolic: Self = wrapper(cls, shape, tensor.dtype, tensor.device, tensor._transposed)
        vars(symbolic).update(vars(tensor))
        return symbolic

    def __reduce_ex__(self, protocol: Any) -> Any:
        if private.is_marked_parameter(self):
            return torch.nn.Parameter, (self.detach(), False)
        recipe = type(self), (*self.parts(), *self._settings(), self.dtype, self._transposed)
        # torch 2.11 keys its cache of compiled graphs by this, and not by the context.
        return (
            (*recipe, {"rounds": True}) if private.is_being_compiled() and rounding.rounds_input() else recipe
        )

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        result = memo[id(self)] = self._map(lambda part: copy.deepcopy(part, memo))
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.format}, shape={list(self.shape)}, {self.dtype}, {self.device})"

    def tolist(self) -> Any:
        return self.dequantize(self.dtype).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize(self.dtype).numpy(force=force)
        array.flags.writeable = False
        return array

    # --- Frozen ---

    @private.never_compiled_unless_inlined
    def requires_grad_(self, requires_grad: bool = True) -> Tensor:  # type: ignore[override]
        if private.called_by_parameter_constructor():
            return self
        if private.is_marked_parameter(self):
            self._origin.would_train = requires_grad
        if requires_grad:
            warnings.warn(
                f"{self._origin.subject(self.format)} stays frozen. To train it, {self._origin.skipping()}.",
                stacklevel=2,
            )
        return self

    def share_memory_(self) -> Tensor:
        for part in self.parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.qdata.is_shared()

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._map(lambda part: part.pin_memory(*args, **kwargs))

    def is_pinned(self, *args: Any, **kwargs: Any) -> bool:
        return self.qdata.is_pinned(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.without_subclass_functions():
            handler = _FUNCTIONS.get(func)
            if func in FSDP_CALLS and not torch.compiler.is_compiling() and private.called_by_fsdp():
                handler = FSDP_CALLS[func]
            result = NotImplemented if handler is None else handler(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch.no_grad():
            result = _dispatch(func, args, kwargs)
        if result is not None:
            return result
        return run_on_stand_ins(func, args, kwargs, PackedTensor, lambda each: each.dequantize(each.dtype))


def _frozen(tensor: PackedTensor, cause: str = "") -> TorchspillError:
    return tensor._origin.frozen_error(tensor.format, cause)


class _NoPointerError(TorchspillError, NotImplementedError):
    """Code that compares addresses to find ties, as PEFT does after a merge, carries on after this kind."""


# --- Functions ---


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() == 1 or (isinstance(bias, Tensor) and bias.dim() != 1):
        return NotImplemented
    return multiply(input, weight, bias, transpose=True)


def autocast(x: Tensor) -> Tensor:
    """A product's input, as autocast would give it."""
    if private.any_autocast() and torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def multiply(x: Any, weight: Any, bias: Tensor | None, transpose: bool) -> Any:
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    if isinstance(x, Tensor):
        x = x.dequantize(x.dtype) if isinstance(x, PackedTensor) else x
        if x.dtype is torch.float64:
            dense = weight.dequantize(x.dtype)
            return functional.linear(x, dense if transpose else dense.t(), bias)
        x = autocast(x)
    if isinstance(bias, PackedTensor):
        bias = bias.dequantize()
    if isinstance(x, Tensor) and not torch.compiler.is_compiling():
        weight._note(read=x.dim() == 2 and x.shape[0] == x.shape[1])  # A rotation, rather than a batch.
    return weight._product(x, bias, transpose != weight._transposed)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options or not isinstance(other, PackedTensor) or other.dim() != 2:
        return NotImplemented
    return multiply(input, other, None, transpose=False)


def _mm(input: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Any:
    return NotImplemented if rest or input.dim() != 2 else _matmul(input, mat2, **options)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Any:
    if (
        rest
        or options
        or not isinstance(mat2, PackedTensor)
        or mat1.dim() != 2
        or input.shape != mat2.shape[1:]
    ):
        return NotImplemented
    return multiply(mat1, mat2, input, transpose=False)


def _copy(target: Tensor, other: Any, non_blocking: bool = False) -> Any:
    source = other
    if isinstance(target, PackedTensor):
        _assign(target, source)
        return target
    if target.shape != source.shape or (target.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    source._note(read=True)
    stored = target.mT if source._transposed else target
    for index in pieces(stored.shape, _VALUES_AT_ONCE, row_step=2):
        stored[index].copy_(source._decode(index, target.dtype))
    return target


def _assign(target: PackedTensor, source: Tensor) -> None:
    """Like a copy between dtypes, this rounds the source to the target's format."""
    alike = (
        isinstance(source, PackedTensor)
        and (type(source), source._settings(), source._transposed)
        == (type(target), target._settings(), target._transposed)
        and source.shape == target.shape
    )
    if not alike:
        was_read = target._origin.was_read
        values = source.dequantize() if isinstance(source, PackedTensor) else torch.as_tensor(source)
        values = (values if values.is_floating_point() else values.float()).expand(target.shape)
        values = values.mT if target._transposed else values
        source = target._encode_like(values)
        is_merge = called_by("peft", "merge")
        if (was_read or is_merge) and not target.is_meta:
            _check_rounding(target, values, source, is_merge)
    assert isinstance(source, PackedTensor)
    for old, new in zip(target.parts(), source.parts(), strict=True):
        if old is not new:
            old.copy_(new)
    target._note(read=False)
    if not torch.compiler.is_compiling():
        target._origin.writes += 1


def _check_rounding(target: PackedTensor, values: Tensor, rounded: PackedTensor, is_merge: bool) -> None:
    """The values may have been computed from the target. See ``origin.py``."""
    change = lost = 0.0
    for index in pieces(values.shape, _VALUES_AT_ONCE, row_step=2):
        wanted = values[index].to(target.device, target.dtype).float()
        old, new = (each._decode(index, target.dtype).to(target.device) for each in (target, rounded))
        change += float((old - wanted).detach().square().sum())
        lost += float((new - wanted).detach().square().sum())
    if not lost or not change:
        return
    if is_merge:  # Even where little is lost, since the remedy needs a model with no layer merged.
        raise _frozen(target, ", as rounding would lose the change")
    # The values that a weight was quantized from give its bytes again. So does a small change.
    is_reload = called_by("torch", "load_state_dict") and all(
        torch.equal(old, new.to(old.device)) for old, new in zip(target.parts(), rounded.parts(), strict=True)
    )
    if lost > _TOLERATED_LOSS**2 * change and not is_reload:
        warnings.warn(
            f"{target._origin.subject(target.format)} is given new values, but rounding them loses much of "
            f"the change. To keep it, {target._origin.skipping()}.",
            stacklevel=5,
        )


def _set_data(target: Tensor, source: Tensor) -> None:
    if type(target) is not type(source) or not isinstance(source, PackedTensor):
        raise _frozen(target if isinstance(target, PackedTensor) else source)  # type: ignore[arg-type]
    private.set_data(target, source)
    for name in (*source._PARTS, *source._SETTINGS, "_transposed"):
        setattr(target, name, getattr(source, name))


def _set_item(target: Tensor, *_: Any) -> Any:
    if isinstance(target, PackedTensor):
        raise _frozen(target)
    return NotImplemented


def _refuse_address(*args: Any, error: type[Exception] = TorchspillError, **_: Any) -> Any:
    if private.is_being_compiled():
        return NotImplemented
    tensor = next(each for each in args if isinstance(each, PackedTensor))
    raise error(
        f"{tensor._origin.subject(tensor.format)} has no floats in memory to point at. Use its qdata, or "
        "dequantize(). To save a model, give its state dict to torch.save or torchspill.quant."
        'save_safetensors, and give a Trainer save_strategy="no". To save a PEFT adapter, pass '
        f"save_embedding_layers=False, or {tensor._origin.skipping()}."
    )


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    **dict.fromkeys((torch.mm, Tensor.mm), _mm),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    Tensor.copy_: _copy,
    Tensor.data_ptr: functools.partial(_refuse_address, error=_NoPointerError),
    Tensor.untyped_storage: _refuse_address,
    Tensor.storage: _refuse_address,
    Tensor.__dlpack__: _refuse_address,
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _refuse_address),
    Tensor.__setitem__: _set_item,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__: PackedTensor.requires_grad_,  # type: ignore[attr-defined]
}


# --- Ops ---


def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None where the op needs dense values."""
    first = args[0]
    if op is aten.mm.default or op is aten.addmm.default:
        with rounding.paused():
            result = (_matmul if op is aten.mm.default else _addmm)(*args, **kwargs)
        return None if result is NotImplemented else result
    if not isinstance(first, PackedTensor):
        return None
    if op is aten.copy_.default:
        _assign(first, args[1])
        return first
    if op is aten.embedding.default and first.dim() == 2 and not first._transposed:
        first._note(read=False)
        return first._gather(args[1], first.dtype)
    if op is aten.new_empty.default or op is aten.new_zeros.default:
        return op(first.qdata.new_empty(0, dtype=first.dtype), *args[1:], **kwargs)
    if op is aten.empty_like.default and first.is_meta and kwargs.get("dtype") is None:  # Module.to_empty
        return first._map(lambda part: torch.zeros_like(part, device=kwargs.get("device")))
    if op is aten.clone.default or op is aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device")
        if not dtype.is_floating_point or (
            first._transposed and kwargs.get("memory_format") is torch.contiguous_format
        ):
            return None
        return first._map(lambda part: part.to(device or part.device, copy=True), dtype)
    # A view of an ordinary tensor is an ordinary tensor, also under inference mode.
    with torch.inference_mode(first.is_inference()):
        if is_an_alias(op, args):
            return first._map(lambda part: part.detach())
        if transposes(op, args):
            return first._map(lambda part: part.detach(), transpose=True)
        views = [_part(first, view, view_args) for view, view_args in _as_simple_views(op, args)]
    if not views or any(view is None for view in views):
        return None
    return views[0] if op is aten.select.int or op is aten.slice.Tensor else views


def _as_simple_views(op: Any, args: tuple[Any, ...]) -> list[tuple[Any, tuple[Any, ...]]]:
    """The selections or slices that the op gives, each with its dimension and its other arguments."""
    if op is aten.select.int or op is aten.slice.Tensor:
        return [(op, args[1:] or (0,))]
    if op is aten.unbind.int:
        dim = args[1] if len(args) > 1 else 0
        return [(aten.select.int, (dim, index)) for index in range(args[0].shape[dim])]
    if op is aten.split.Tensor and args[1] > 0:
        step, dim = args[1], args[2] if len(args) > 2 else 0
        return [
            (aten.slice.Tensor, (dim, start, start + step)) for start in range(0, args[0].shape[dim], step)
        ]
    return []


def _part(tensor: PackedTensor, op: Any, args: tuple[Any, ...]) -> Tensor | None:
    splits_a_matrix = args[0] % tensor.dim() >= tensor.dim() - 2
    return None if tensor._transposed and splits_a_matrix else tensor._view(op, (tensor, *args))


def is_an_alias(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether the op is a view that changes nothing, as in an autograd function that returns its input."""
    if op is aten.view.default or op is aten.expand.default:
        return tuple(args[1]) == args[0].shape
    return op is aten.detach.default or op is aten.alias.default


def transposes(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether the op swaps the last two dimensions."""
    rank = args[0].dim()
    if rank < 2:
        return False
    if op is aten.transpose.int:
        return {args[1] % rank, args[2] % rank} == {rank - 2, rank - 1}
    if op is aten.permute.default:
        return tuple(dim % rank for dim in args[1]) == _swapped(range(rank))
    return op is aten.t.default and rank == 2
