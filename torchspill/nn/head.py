"""A model's head as a recipe for its logits, which are computed for a few words at a time.

It goes through each weight by rows, so that a paged weight and its gradient need not fit the budget.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.quant import rounding
from torchspill.quant.pieces import ordinary_copy

ELEMENTS_OF_A_CHUNK = 1 << 21


class Product(NamedTuple):
    """``linear`` of [tokens, features], [words, features] and [words]."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class Precision(NamedTuple):
    """What was in force when a product was asked for."""

    autocast: torch.dtype | None
    rounds_input: bool


@dataclass(frozen=True)
class Head:
    """``finish`` takes the products' results element by element: it adds, scales, caps or casts."""

    products: tuple[Product, ...]
    finish: Callable[..., Tensor]
    precisions: tuple[Precision, ...]
    words: range
    # Which rows of the products' hidden states it is for. None means all.
    tokens: Tensor | None = None

    @classmethod
    @private.never_compiled  # The compiler cannot see whether a pass is being recomputed.
    def of(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Head":
        device = hidden.device.type
        cast_to = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        product = Product(hidden.reshape(hidden.shape[:-1].numel(), weight.shape[1]), weight, bias)
        return cls(
            (product,),
            lambda logits: logits,
            (Precision(cast_to, rounding.rounds_input()),),
            range(len(weight)),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.products[0].hidden if self.tokens is None else self.tokens), len(self.words)

    def part(self, tokens: Tensor, words: slice = slice(None)) -> "Head":
        return replace(
            self, tokens=tokens if self.tokens is None else self.tokens[tokens], words=self.words[words]
        )

    def gathered(self) -> "Head":
        """With hidden states for only its own tokens."""
        if (tokens := self.tokens) is None:
            return self
        products = tuple(each._replace(hidden=each.hidden.index_select(0, tokens)) for each in self.products)
        return replace(self, products=products, tokens=None)

    def tensors(self) -> list[Tensor | None]:
        return list(itertools.chain(*self.products))

    def over(self, tensors: Sequence[Any]) -> "Head":
        """With these in the places of ``tensors()``."""
        return replace(
            self, products=tuple(Product(*tensors[at : at + 3]) for at in range(0, len(tensors), 3))
        )

    def detached(self) -> "Head":
        return self.over([None if tensor is None else tensor.detach() for tensor in self.tensors()])

    # --- Computing, once it is gathered ---

    def chunks(self, size: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Some of its words, and their logits, which are the caller's to change."""
        for columns, _, logits in self._chunks(size, [False] * 3 * len(self.products)):
            yield columns, logits

    def gradients(
        self, wanted: Sequence[bool], slopes_of: Callable[[slice, Tensor], Tensor], size: int | None = None
    ) -> list[Tensor | None]:
        """Of ``tensors()``. ``slopes_of`` gives the gradient of a chunk, which it must not change."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                found = self.gradients(wanted, slopes_of, size)
            leads = list(itertools.compress(self.tensors(), wanted))
            return [None if each is None else _FirstDerivative.apply(each, *leads) for each in found]
        tensors: list[Any] = self.tensors()
        totals: list[Any] = [None] * len(tensors)
        places = list(itertools.compress(range(len(tensors)), wanted))
        for place in places:
            dtype = None if place % 3 else torch.promote_types(tensors[place].dtype, torch.float32)
            totals[place] = torch.zeros_like(tensors[place], dtype=dtype)  # Paged, if the weight is.
        for columns, inputs, logits in self._chunks(size, wanted):
            slopes, words = slopes_of(columns, logits.detach()).to(logits.dtype), self.words[columns]
            parts = torch.autograd.grad(logits, [inputs[place] for place in places], slopes)
            for place, part in zip(places, parts, strict=True):
                if place % 3:
                    totals[place][words.start : words.stop].copy_(part)
                else:
                    totals[place] += part
        return totals

    def _chunks(self, size: int | None, wanted: Sequence[bool]) -> Iterator[tuple[slice, list[Any], Tensor]]:
        tensors, (tokens, words) = self.detached().tensors(), self.shape
        size = size or words_in_a_chunk(max(tokens, *(each.weight.shape[1] for each in self.products)))
        device = self.products[0].hidden.device.type
        for start in range(0, words, size):
            columns = slice(start, min(start + size, words))
            inputs = [_rows(t, self.words[columns]) if place % 3 else t for place, t in enumerate(tensors)]
            for tensor in itertools.compress(inputs, wanted):
                tensor.requires_grad_()  # type: ignore[union-attr]
            with torch.set_grad_enabled(any(wanted)), torch.autocast(device, enabled=False):
                logits = self.finish(*map(_multiplied, self.over(inputs).products, self.precisions))
            yield columns, inputs, logits


class _FirstDerivative(torch.autograd.Function):
    """``once_differentiable`` refuses only if the loss's own gradient has a graph, which it seldom has."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise TorchspillError(
            "The chunked loss has no second derivative. Compute the logits (call the model without labels=), "
            "and give them to F.cross_entropy."
        )


def words_in_a_chunk(height: int) -> int:
    return max(ELEMENTS_OF_A_CHUNK // max(height, 1) // 64, 1) * 64


def _multiplied(product: Product, precision: Precision) -> Tensor:
    device, cast_to = product.hidden.device.type, precision.autocast
    # With its cache, autocast would keep its cast of every chunk.
    with (
        torch.autocast(device, cast_to, cast_to is not None, cache_enabled=False),
        rounding.again(precision.rounds_input),
    ):
        return functional.linear(*product)


def _rows(tensor: Tensor | None, words: range) -> Tensor | None:
    if tensor is None:
        return None
    rows = tensor[words.start : words.stop]
    return rows if hasattr(rows, "qdata") else ordinary_copy(rows)
