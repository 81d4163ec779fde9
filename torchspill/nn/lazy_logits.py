"""Logits that are computed only where they are read.

A model's own code then scales, caps, shifts and flattens them at no cost, and its call of ``cross_entropy``
runs in chunks. Any other op gets the values that it covers, and autograd follows it as ever.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.nn.cross_entropy import cross_entropy_of
from torchspill.nn.head import ELEMENTS_OF_A_CHUNK, Head
from torchspill.quant.pieces import ordinary_copy

_aten = torch.ops.aten
_ELEMENTWISE = (_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.tanh, _aten.sigmoid, _aten.clamp)
_COPIES = (_aten.clone, _aten._to_copy)
_WITH_A_VECTOR = (Tensor.add, Tensor.mul)
_BEST_OF_EACH_ROW = (_aten.argmax.default, _aten.max.dim)
_READ_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
_COPY_THE_OBJECT = (Tensor.__reduce_ex__, Tensor.__deepcopy__)
_KEEP_AN_ADDRESS = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ROWS_SAMPLED = 8


class Origin:
    """One call of a head. It knows whether the weights are still those of that call."""

    def __init__(self, head: Head) -> None:
        # The op that first had most of the logits computed at once, if one has.
        self.whole_for: str | None = None
        # FSDP2's, which it expects to run before the head's backward pass.
        self.hooks: list[Callable[[Tensor], Any]] = []
        self._tensors = [tensor for tensor in head.tensors() if tensor is not None]
        self._weight = head.products[0].weight
        self._versions, self._sample = self._read_versions(), self._read_sample()

    def _read_versions(self) -> list[int]:
        return [private.version(tensor) for tensor in self._tensors if not tensor.is_inference()]

    def _read_sample(self) -> Tensor | None:
        """An update through ``.data`` changes no version."""
        return ordinary_copy(self._weight.detach()[:_ROWS_SAMPLED]) if self._weight.requires_grad else None

    def check(self) -> None:
        weight = getattr(self._weight, "qdata", self._weight)
        is_there = private.own_storage(weight).nbytes() and self._versions == self._read_versions()
        if is_there and self._sample is not None and (now := self._read_sample()) is not None:
            is_there = now.shape == self._sample.shape and now.allclose(self._sample, 0, 0, equal_nan=True)
        if not is_there:
            raise TorchspillError(
                "Under use_chunked_loss the logits are computed when they are read, and the head's weights "
                "have since been updated or, by FSDP2, freed. Read them before the backward pass, or call "
                "the model without labels=."
            )


@dataclass(eq=False)
class _Matrix:
    """What views share: [tokens, words]. Once anything may write to them, it has ``values``."""

    head: Head
    origins: list[Origin]
    values: Tensor | None = None


class LazyLogits(Tensor):
    _matrix: _Matrix
    # Whether autograd leads from it to the head's tensors by the head's recipe, and by nothing else.
    _follows_its_head: bool

    @staticmethod
    def of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "LazyLogits":
        head = Head.of(hidden, weight, bias)
        dtype = hidden.dtype if hidden.dtype is torch.float64 else head.precisions[0].autocast or hidden.dtype
        shape = (*hidden.shape[:-1], len(weight))
        logits: LazyLogits = _FromTheHead.apply(_Matrix(head, [Origin(head)]), shape, dtype, *head.tensors())
        logits._follows_its_head = logits.requires_grad
        return logits

    @property
    def origins(self) -> list[Origin]:
        return self._matrix.origins

    @classmethod
    @private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.without_subclass_functions():
            if func is functional.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if func in _WITH_A_VECTOR and _is_for_each_word(*args):
                args = (args[0], _for_each_token(*args))
            elif func is Tensor.register_hook and private.called_by_fsdp():
                args[0].origins[0].hooks.append(args[1])
            elif func in (Tensor.register_hook, Tensor.retain_grad):
                raise TorchspillError(
                    f"Under use_chunked_loss the loss gives the logits no gradient, so {func.__name__} would "
                    "not see it. Call the model without labels=, and compute the loss from its logits."
                )
            elif func == _SET_DATA:
                raise TorchspillError(
                    "Under use_chunked_loss the logits are computed when they are read, so their .data "
                    "cannot be replaced. Write to it, as logits.data.copy_(values) does."
                )
            elif func in _KEEP_AN_ADDRESS:
                args = (_keep_values(args[0], func.__name__), *args[1:])
            elif func in _READ_MEMORY or func in _COPY_THE_OBJECT:
                args = (_values(args[0], func.__name__).requires_grad_(args[0].requires_grad), *args[1:])
            return func(*args, **kwargs)

    @classmethod
    @private.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with private.without_subclass_functions():
            if private.is_composite(func):  # It arrives whole only under inference mode.
                return private.run_composite(func, args, kwargs)
            if func.is_view or func is _aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
                return _view(func, args, kwargs)
            if (result := _without_values(func, args, kwargs)) is not None:
                return result
            written = private.declared_writes(func)
            arguments = dict(zip((each.name for each in private.schema(func).arguments), args, strict=False))
            targets = [value for key, value in (arguments | kwargs).items() if key in written]
            private.map_only(cls, lambda logits: _keep_values(logits, name), targets)
            args, kwargs = private.map_only(cls, lambda logits: _values(logits, name), (args, kwargs))
            result = func(*args, **kwargs)
            return targets[0] if len(targets) == 1 and isinstance(result, Tensor) else result


def _new(matrix: _Matrix, shape: Any, dtype: torch.dtype, follows_its_head: bool) -> LazyLogits:
    device = matrix.head.products[0].hidden.device
    logits: LazyLogits = private.make_wrapper(LazyLogits, shape, dtype=dtype, device=device)
    logits._matrix, logits._follows_its_head = matrix, follows_its_head and torch.is_grad_enabled()
    return logits


class _FromTheHead(torch.autograd.Function):
    """The way of a gradient that is as large as the logits."""

    @staticmethod
    def forward(ctx: Any, matrix: _Matrix, shape: Any, dtype: torch.dtype, *_: Tensor | None) -> Tensor:
        ctx.head, ctx.origin = matrix.head, matrix.origins[0]
        return _new(matrix, shape, dtype, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.origin.check()
        slopes = grad.reshape(ctx.head.shape)
        return (
            None,
            None,
            None,
            *ctx.head.gradients(ctx.needs_input_grad[3:], lambda words, _: slopes[:, words]),
        )


# --- What needs no values ---


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    follows = base._follows_its_head and torch.is_grad_enabled() and func is not _aten.detach.default

    def wrap(view: Tensor) -> Tensor:
        if view is not base:
            view = private.as_class(LazyLogits, view)
            view._matrix, view._follows_its_head = base._matrix, follows  # type: ignore[attr-defined]
        return view

    if func is _aten.view.dtype:
        return func(_keep_values(base, "view"), *args[1:])
    with private.without_dispatch():
        return private.map_only(Tensor, wrap, func(*args, **kwargs))


def _tokens_of(logits: LazyLogits) -> tuple[Tensor, slice] | None:
    """Its matrix's row for each of its own, and the columns. None if it is not cut so, or has its values."""
    (tokens, words), offset = logits._matrix.head.shape, int(logits.storage_offset())
    if logits._matrix.values is not None or not logits.dim() or not logits.numel():
        return None
    *strides, last = (stride * (size > 1) for size, stride in zip(logits.shape, logits.stride(), strict=True))
    columns = slice(offset % words, offset % words + logits.shape[-1])
    if last != 1 or any(stride % words for stride in strides) or columns.stop > words:
        return None
    rows = torch.arange(tokens, device=logits.device)
    return rows.as_strided(
        logits.shape[:-1], [stride // words for stride in strides], offset // words
    ), columns


def _head_of(logits: LazyLogits) -> Head | None:
    if (cut := _tokens_of(logits)) is None:
        return None
    head = logits._matrix.head
    return (
        head
        if logits.is_contiguous()
        and logits.shape[-1:] == head.shape[1:]
        and len(cut[0].flatten()) == head.shape[0]
        else head.part(cut[0].flatten(), cut[1])
    )


def _without_values(func: Any, args: Any, kwargs: Any) -> Any:
    """None if the op needs them."""
    logits = args[0]
    if not isinstance(logits, LazyLogits) or private.declared_writes(func):
        return None
    if func.overloadpacket in _ELEMENTWISE or func.overloadpacket in _COPIES:
        return _elementwise(func, args, kwargs)
    if (cut := _tokens_of(logits)) is None:
        return None
    if func is _aten.index.Tensor and all(index is not None for index in args[1]):
        if (
            sum(index.dim() if index.dtype in (torch.bool, torch.uint8) else 1 for index in args[1])
            < logits.dim()
        ):
            tokens = func(cut[0], args[1])
            matrix = _Matrix(logits._matrix.head.part(tokens.flatten(), cut[1]), logits.origins)
            return _new(matrix, (*tokens.shape, logits.shape[-1]), logits.dtype, logits._follows_its_head)
    elif func in _BEST_OF_EACH_ROW and len(args) == 2 and args[1] in (-1, logits.dim() - 1) and not kwargs:
        # Each part reads the whole weight, so they are larger than a loss's chunks.
        parts = cut[0].flatten().split(max(8 * ELEMENTS_OF_A_CHUNK // logits.shape[-1], 1))
        results = [func(_computed(logits, logits._matrix.head.part(part, cut[1])), -1) for part in parts]
        if isinstance(results[0], Tensor):
            return torch.cat(results).view(logits.shape[:-1])
        return tuple(torch.cat(each).view(logits.shape[:-1]) for each in zip(*results, strict=True))
    return None


def _elementwise(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """With numbers, or with the like of itself, as an adapter on the head is."""
    first, *others = args
    operands: list[Any] = [first, *(other for other in others if isinstance(other, Tensor))]
    if any(not isinstance(each, LazyLogits) or each.shape != first.shape for each in operands):
        return None
    if kwargs.get("device", first.device) != first.device or kwargs.get("pin_memory"):
        return None
    heads: list[Any] = [_head_of(each) for each in operands]
    if any(head is None for head in heads):
        return None
    heads = [
        head if each.requires_grad else head.detached() for head, each in zip(heads, operands, strict=True)
    ]
    if len(heads) == 1:
        head = replace(heads[0], finish=functools.partial(_after, heads[0].finish, func, others, kwargs))
    elif len(others) == 1 and all(each.tokens is None and each.words == heads[0].words for each in heads):
        one, other = heads
        finish = functools.partial(_of_both, one.finish, len(one.products), other.finish, func, kwargs)
        head = Head(one.products + other.products, finish, one.precisions + other.precisions, one.words)
    else:
        return None
    trial = func(
        *private.map_only(LazyLogits, lambda t: torch.empty(0, dtype=t.dtype, device=t.device), args),
        **kwargs,
    )
    if not trial.is_floating_point():
        return None
    # Without a graph it may yet be made a leaf, whose gradient the loss must not pass by.
    follows = {each._follows_its_head for each in operands if each.requires_grad} == {True}
    matrix = _Matrix(head, [origin for each in operands for origin in each.origins])
    return _new(matrix, first.shape, trial.dtype, follows)


def _is_for_each_word(logits: Any, other: Any = None, *rest: Any) -> bool:
    """A bias or a scale that is kept outside the head, as BART's is."""
    if (
        rest
        or not isinstance(other, Tensor)
        or isinstance(other, LazyLogits)
        or not other.is_floating_point()
    ):
        return False
    return 0 < other.dim() <= logits.dim() and other.numel() == other.shape[-1] == logits.shape[-1]


def _for_each_token(logits: LazyLogits, vector: Tensor) -> LazyLogits:
    ones = torch.ones((*logits.shape[:-1], 1), dtype=vector.dtype, device=logits.device)
    with torch.autocast(logits.device.type, enabled=False):
        return LazyLogits.of(ones, vector.reshape(-1, 1), None)


def _after(finish: Any, func: Any, others: list[Any], kwargs: Any, *results: Tensor) -> Tensor:
    logits = finish(*results)
    return logits if func is _aten.clone.default else func(logits, *others, **kwargs)  # type: ignore[no-any-return]


def _of_both(first: Any, count: int, second: Any, func: Any, kwargs: Any, *results: Tensor) -> Tensor:
    return func(first(*results[:count]), second(*results[count:]), **kwargs)  # type: ignore[no-any-return]


def _cross_entropy(
    logits: Any,
    labels: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **unsupported: Any,
) -> Tensor | None:
    """None if it has to be torch's."""
    if not isinstance(logits, LazyLogits) or (logits.requires_grad and not logits._follows_its_head):
        return None
    if label_smoothing or any(value is not None for value in unsupported.values()) or logits.dim() < 2:
        return None
    with torch.no_grad():
        by_token: Any = logits.movedim(1, -1)
    is_usual = labels.dtype is torch.int64 and reduction in ("mean", "sum", "none")
    if not is_usual or labels.shape != by_token.shape[:-1] or (head := _head_of(by_token)) is None:
        return None
    for origin in logits.origins:
        origin.check()
    loss = cross_entropy_of(
        head if logits.requires_grad else head.detached(), labels, ignore_index, reduction
    )
    for hook in (hook for origin in logits.origins for hook in origin.hooks) if loss.requires_grad else ():
        loss.register_hook(hook)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)


# --- Values ---


def _computed(logits: LazyLogits, head: Head) -> Tensor:
    for origin in logits.origins:
        origin.check()
    with torch.no_grad():
        values = torch.empty(head.shape, dtype=logits.dtype, device=logits.device)
        for words, chunk in head.gathered().chunks():
            values[:, words] = chunk
    return values


def _values(logits: LazyLogits, op: str) -> Tensor:
    """An ordinary tensor, with no graph."""
    matrix = logits._matrix
    head = _head_of(logits)
    if matrix.values is None and (
        head is None or 2 * logits.numel() > matrix.head.shape[0] * matrix.head.shape[1]
    ):
        for origin in matrix.origins:
            origin.whole_for = origin.whole_for or op
    if head is not None:
        return _computed(logits, head).view(logits.shape)
    whole = _computed(logits, matrix.head) if matrix.values is None else matrix.values
    return whole.as_strided(logits.shape, logits.stride(), logits.storage_offset())


def _keep_values(logits: LazyLogits, op: str) -> Tensor:
    """From now on it is like any tensor, and so are its views."""
    if (matrix := logits._matrix).values is None:
        matrix.values = _computed(logits, matrix.head)
        for origin in matrix.origins:
            origin.whole_for = origin.whole_for or op
    return _values(logits, op)
