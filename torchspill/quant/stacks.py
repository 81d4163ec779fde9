"""Catches what mixtures and adapters do with a packed stack of experts, so that it is never expanded.

``stack[ids]``, and a stack plus an adapter's update, are ``LazyExperts``. Autograd records these as it would
dense tensors, so any use of one has the right gradient. A product that is caught as a function takes a
shortcut: it multiplies by the update's factors, and no gradient of the stack's size is made.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.quant import rounding
from torchspill.quant.experts import Experts, Update
from torchspill.quant.origin import called_by
from torchspill.quant.packed import PackedTensor, is_an_alias, transposes, wrapper
from torchspill.quant.read_only import ReadOnly, run_on_stand_ins

aten = torch.ops.aten


class LazyExperts(ReadOnly):
    _experts: Experts
    #: How often the tensors that it is made of had been written when it was made.
    _writes: list[int]
    #: Its ``grad_fn``, if that leads to the factors by nothing but the ops that are caught here.
    _known_node: Any = None

    def __new__(cls, experts: Experts) -> Self:
        stack = experts.stack
        self: Self = wrapper(cls, experts.shape, stack.dtype, stack.device, stack._transposed)
        self._experts, self._origin, self._writes = experts, stack._origin, _writes_to(experts)
        return self

    def _unchanged(self) -> Experts:
        if _writes_to(self._experts) != self._writes:
            raise TorchspillError(
                f"{self._origin.subject(self._experts.stack.format)}, or what was added to it, has changed "
                "since this tensor was computed from it. Compute it again, or clone() it before the change."
            )
        return self._experts

    def _ordinary(self) -> Tensor:
        return self._unchanged().values()

    def _may_be_bypassed(self) -> bool:
        if not self.requires_grad:
            return True
        is_watched = self.retains_grad or private.has_backward_hooks(self)
        return self.grad_fn is not None and self.grad_fn is self._known_node and not is_watched

    @classmethod
    @private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with private.without_subclass_functions():
            result = run_function(func, args, kwargs or {})
            return func(*args, **(kwargs or {})) if result is NotImplemented else result

    @classmethod
    @private.never_compiled_unless_inlined
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = run_op(func, args, kwargs or {})
        if result is NotImplemented:
            return run_on_stand_ins(func, args, kwargs or {}, cls, cls._ordinary)
        return result


def _writes_to(experts: Experts) -> list[int]:
    factors = [factor for update in experts.updates for factor in update.factors if not factor.is_inference()]
    return [experts.stack._origin.writes, *map(private.version, factors)]


def _experts_in(tensor: Any) -> Experts | None:
    if isinstance(tensor, LazyExperts):
        return tensor._unchanged()
    return Experts(tensor) if isinstance(tensor, PackedTensor) and tensor.dim() == 3 else None


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and not isinstance(tensor, PackedTensor | LazyExperts)


# --- Products. Each gives NotImplemented for operands that it does not know, and torch then sees to them. ---


def _operand(weight: Any, other: Any) -> Experts | None:
    """The experts in ``weight``, to multiply ``other`` by."""
    experts = _experts_in(weight) if _is_dense(other) else None
    if experts is None or not isinstance(weight, LazyExperts):
        return experts
    if torch.jit.is_tracing() or private.is_making_a_graph():  # It would keep this call's choice of experts.
        return None
    if not torch.is_grad_enabled():
        return experts
    if not weight.requires_grad:
        return experts.detached()
    return experts if weight._may_be_bypassed() else None


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options:
        return NotImplemented
    if (experts := _operand(other, input)) is not None and input.shape[-1:] == other.shape[-2:-1]:
        return experts.matmul(input) if input.dim() > 1 else experts.matmul(input[None]).squeeze(-2)
    if (experts := _operand(input, other)) is not None and other.shape[-2:][:1] == input.shape[-1:]:
        if other.dim() == 1:
            return experts.transposed().matmul(other[None]).squeeze(-2)
        return experts.transposed().matmul(other.mT).mT.contiguous()
    return NotImplemented


def _mm(input: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Any:
    return _matmul(input, mat2, **options) if input.dim() == mat2.dim() == 2 and not rest else NotImplemented


def _bmm(input: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Any:
    fits = input.dim() == mat2.dim() == 3 and input.shape[0] == mat2.shape[0]
    return _matmul(input, mat2, **options) if fits and not rest else NotImplemented


def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *rest: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Any:
    product = _bmm(batch1, batch2, *rest, **options) if beta == 1 else NotImplemented
    if product is NotImplemented:
        return product
    return torch.add(input.to(product.dtype).expand_as(product), product, alpha=alpha)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    experts = _operand(weight, input) if weight.dim() == 2 else None
    if experts is None:
        return NotImplemented
    out = experts.transposed().matmul(input)
    return out if bias is None else out + bias.to(out.dtype)


def _grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Any:
    experts = _operand(mat2, input)
    if experts is None or bias is not None or out_dtype not in (None, input.dtype):
        return NotImplemented
    if offs is None:
        with torch.autocast(input.device.type, enabled=False):
            return _bmm(input, mat2)
    return experts.grouped(input, offs) if experts.chosen is None and input.dim() == 2 else NotImplemented


def _transformers_grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    return _grouped_mm(input, weight, offs.int())


_SPELLINGS: dict[Callable[..., Any], tuple[Any, ...]] = {
    _matmul: (torch.matmul, Tensor.matmul, Tensor.__matmul__),
    _mm: (torch.mm, Tensor.mm, aten.mm.default),
    _bmm: (torch.bmm, Tensor.bmm, aten.bmm.default),
    _baddbmm: (torch.baddbmm, Tensor.baddbmm, aten.baddbmm.default),
    _grouped_mm: private.GROUPED_PRODUCTS,
    _linear: (functional.linear,),
}
_PRODUCTS = {spelling: handler for handler, spellings in _SPELLINGS.items() for spelling in spellings}


def _product(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_transformers = private.op_name(func) == "transformers::grouped_mm_fallback"
    handler = _transformers_grouped_mm if is_transformers else _PRODUCTS.get(func)
    return NotImplemented if handler is None else handler(*args, **kwargs)


def run_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For ``__torch_function__``, with that switched off. NotImplemented if there is nothing to do."""
    result = _product(func, args, kwargs)
    if result is not NotImplemented or func not in _DERIVATIONS:
        return result
    result = func(*args, **kwargs)
    if args and (not isinstance(args[0], LazyExperts) or args[0]._may_be_bypassed()):
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, LazyExperts):
                each._known_node = each.grad_fn
    return result


# --- Lazy results ---

_METHODS = ("add", "baddbmm", "index_select", "permute", "select", "swapaxes", "t", "transpose", "unbind")
#: The functions whose gradient is that of the op which ``_derived`` catches.
_DERIVATIONS = {getattr(owner, name) for name in _METHODS for owner in (torch, Tensor)}
_DERIVATIONS |= {Tensor.__add__, Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]


def run_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For ``__torch_dispatch__``. NotImplemented where the op needs dense values."""
    if args and (experts := _experts_in(args[0])) is not None:
        result = _derived(experts, op, args, kwargs)
        if result is not NotImplemented:
            return result
    with torch.no_grad(), rounding.paused():
        return _product(op, args, kwargs)


def _derived(experts: Experts, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if op is aten.baddbmm.default or op is aten.add.Tensor:
        return _updated(experts if first.requires_grad else experts.detached(), op, args[1:], **kwargs)
    if first.dim() > 2 and (op is aten.index.Tensor or (op is aten.index_select.default and args[1] == 0)):
        return _selected(experts, op, args)
    if not (isinstance(first, LazyExperts) and op.is_view):
        return NotImplemented
    # A view of an ordinary tensor is an ordinary tensor, also under inference mode.
    with torch.inference_mode(first.is_inference()):
        if is_an_alias(op, args):
            return LazyExperts(experts)
        if transposes(op, args):
            return LazyExperts(experts.transposed())
        dim = args[1] if len(args) > 1 else 0
        if (
            op in (aten.select.int, aten.slice.Tensor, aten.unbind.int)
            and dim % first.dim() < first.dim() - 2
        ):
            chosen = op(experts.numbers(), dim % first.dim(), *args[2:])
            return private.map_only(Tensor, lambda each: LazyExperts(replace(experts, chosen=each)), chosen)
    return NotImplemented


def _may_be_lazy(experts: Experts) -> bool:
    """A tracer must see every op, and has no values to go by."""
    return not (experts.stack.is_meta or private.is_being_compiled() or private.is_faking())


def _selected(experts: Experts, op: Any, args: tuple[Any, ...]) -> Any:
    indices = args[-1] if op is aten.index.Tensor else [args[-1]]
    if len(indices) != 1 or (indices[0].dtype in (torch.bool, torch.uint8) and indices[0].dim() != 1):
        return NotImplemented
    if not _may_be_lazy(experts):
        is_plain = isinstance(args[0], PackedTensor)
        return experts.stack._map(lambda part: op(part, *args[1:])) if is_plain else NotImplemented
    chosen = op(experts.numbers(), *private.map_only(Tensor, Tensor.cpu, args[1:]))
    return LazyExperts(replace(experts, chosen=chosen))


def _updated(experts: Experts, op: Any, factors: tuple[Any, ...], beta: Any = 1, alpha: Any = 1) -> Any:
    """A sum is lazy only for an adapter's forward pass. Elsewhere it may be meant to be kept, or changed."""
    stack = experts.stack
    if experts.chosen is not None or beta != 1:
        return NotImplemented
    kind = (3, stack.dtype, stack.device)
    if not all(_is_dense(each) and (each.dim(), each.dtype, each.device) == kind for each in factors):
        return NotImplemented
    first, last = factors[0].shape, factors[-1].shape
    if (*first[:2], last[2]) != stack.shape or (len(factors) == 2 and first[::2] != last[:2]):
        return NotImplemented
    is_trained = torch.is_grad_enabled() and private.any_requires_grad(*factors)
    if not (is_trained or called_by("torch.nn.utils", "forward")):  # That is, by a parametrization.
        return NotImplemented
    if private.is_being_compiled():  # A graph would hold the sum in floats.
        raise private.graph_break_at(op)
    if not _may_be_lazy(experts):
        return NotImplemented
    return LazyExperts(replace(experts, updates=(*experts.updates, Update(factors, alpha))))
