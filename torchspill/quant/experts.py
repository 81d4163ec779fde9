"""The arithmetic of a packed stack of experts, some of which may be chosen, and which may have adapters.

Each product is the packed one plus the adapters' own, so no expert is ever expanded or added to.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.quant.grouped import check_operands, rows_by_expert
from torchspill.quant.packed import PackedTensor, autocast, multiply


@dataclass(frozen=True, eq=False)
class Update:
    """Added to a stack: ``scale`` times the product of the ``factors``, which are dense stacks."""

    factors: tuple[Tensor, ...]
    scale: float
    transposed: bool = False
    # Selecting from a factor would fill a gradient of its whole size for each expert. Unbinding fills one.
    _unbound: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)

    def detached(self) -> "Update":
        return Update(tuple(factor.detach() for factor in self.factors), self.scale, self.transposed)

    def apply(self, expert: int, x: Tensor) -> Tensor:
        matrices = [self._matrix(index, expert).to(x.dtype) for index in range(len(self.factors))]
        in_order = [matrix.t() for matrix in reversed(matrices)] if self.transposed else matrices
        return functools.reduce(torch.matmul, in_order, x)

    def values(self, chosen: int | slice | Tensor) -> Tensor:
        product = functools.reduce(torch.matmul, (factor[chosen] for factor in self.factors))
        return product.mT if self.transposed else product

    def _matrix(self, index: int, expert: int) -> Tensor:
        factor = self.factors[index]
        if not (factor.requires_grad and torch.is_grad_enabled()):
            return _with_unit_stride(factor[expert])
        if index not in self._unbound:
            self._unbound[index] = _with_unit_stride(factor).unbind()
        return self._unbound[index][expert]


@dataclass(frozen=True, eq=False)
class Experts:
    """Stands for ``(stack + updates)[chosen]``. Its products have it on the right."""

    stack: PackedTensor
    updates: tuple[Update, ...] = ()
    #: Experts' numbers, on the CPU, in any shape. None for all of them in order.
    chosen: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(self.stack.shape[:1] if self.chosen is None else self.chosen.shape), *self.stack.shape[1:])

    def numbers(self) -> Tensor:
        return torch.arange(self.stack.shape[0], device="cpu") if self.chosen is None else self.chosen

    def detached(self) -> "Experts":
        return replace(self, updates=tuple(update.detached() for update in self.updates))

    def transposed(self) -> "Experts":
        updates = tuple(replace(update, transposed=not update.transposed) for update in self.updates)
        return Experts(self.stack._map(lambda part: part, transpose=True), updates, self.chosen)

    def values(self) -> Tensor:
        chosen = slice(None) if self.chosen is None else self.chosen
        dense = self.stack._map(lambda part: part[chosen]).dequantize(self.stack.dtype)
        with torch.no_grad(), _without_autocast(dense):
            for update in self.updates:
                dense.add_(update.values(chosen), alpha=update.scale)
        return dense

    def grouped(self, x: Tensor, offs: Tensor) -> Tensor:
        """As ``grouped_mm``, for all the experts in order."""
        check_operands(x, self.stack.shape, self.stack.shape[1], offs)
        if x.dtype is torch.float64:
            out = self._by_expert(self._base_product, x, offs)
        else:
            out = self.stack._grouped_product(x, offs)
        for update in self.updates:
            out = out.add(self._by_expert(update.apply, x, offs), alpha=update.scale)
        return out

    def matmul(self, x: Tensor) -> Tensor:
        """``x`` is [..., rows, width], and is broadcast against the experts."""
        x = autocast(x)
        if self.chosen is not None and self.chosen.dim() == 0:
            return self._single_product(int(self.chosen), x)
        count, rows = self.stack.shape[0], x.shape[-2]
        if self.chosen is None and x.shape[:-2] == (count,):
            ends = torch.arange(1, count + 1, dtype=torch.int32, device=x.device) * rows
            return self.grouped(x.flatten(0, 1), ends).unflatten(0, (count, rows))
        batch = torch.broadcast_shapes(x.shape[:-2], self.shape[:-2])
        numbers, order = self.numbers().expand(batch).flatten().to(x.device).sort(stable=True)
        ends = torch.searchsorted(numbers, torch.arange(count, device=x.device), right=True).int() * rows
        in_order = x.expand(*batch, -1, -1).flatten(0, -3).index_select(0, order)
        out = self.grouped(in_order.flatten(0, 1), ends).unflatten(0, (order.shape[0], rows))
        return out.index_select(0, order.argsort()).unflatten(0, batch)

    def _base_product(self, expert: int, x: Tensor) -> Tensor:
        return multiply(x, self.stack._map(lambda part: part[expert]), None, transpose=False)  # type: ignore[no-any-return]

    def _single_product(self, expert: int, x: Tensor) -> Tensor:
        out = self._base_product(expert, x)
        for update in self.updates:
            out = out.add(update.apply(expert, x), alpha=update.scale)
        return out

    def _by_expert(self, product: Callable[[int, Tensor], Tensor], x: Tensor, offs: Tensor) -> Tensor:
        # Where no expert has rows, an empty product still leads the backward pass to the factors.
        routed = rows_by_expert(offs, len(x)) or {0: slice(0, 0)}
        lengths = [rows.stop - rows.start for rows in routed.values()]
        *runs, unrouted = x.split([*lengths, len(x) - sum(lengths)])
        with _without_autocast(x):
            products = list(map(product, routed, runs))
            return torch.cat([*products, x.new_zeros(len(unrouted), self.stack.shape[2])])


def _with_unit_stride(matrices: Tensor) -> Tensor:
    """PEFT interleaves the experts in one factor. Each product would copy its own out again, slowly."""
    return matrices if 1 in matrices.stride()[-2:] else matrices.contiguous()


def _without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return (
        torch.autocast(tensor.device.type, enabled=False)
        if private.any_autocast()
        else contextlib.nullcontext()
    )
