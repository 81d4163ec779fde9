"""Cross entropy over a large vocabulary, without the logits.

torch's own ``linear_cross_entropy`` is newer than 2.11. This one also goes through the weight by rows, so
that a paged weight and its gradient need not fit the budget.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchspill.errors import OperandError, OperandTypeError, OptionError
from torchspill.ops.operands import check_tensors
from torchspill.quant.pieces import ordinary_copy

_OP = "chunked_cross_entropy"
_ELEMENTS_OF_A_CHUNK = 1 << 22


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> Tensor:
    """``F.cross_entropy`` of ``F.linear(hidden, weight, bias)``, to float rounding, in float32 at least.

    The backward pass computes the logits again, so the head costs four products instead of three.

    Args:
        hidden: [..., features].
        weight: [words, features]. It may be paged or quantized.
        labels: [...], integers. They are not shifted.
        chunk_size: The words to take at a time. By default, about 16 MiB of logits or of the weight.
    """
    _check(hidden, weight, labels, bias, ignore_index)
    if reduction not in ("mean", "sum", "none"):
        raise OptionError(f'{_OP}: reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if chunk_size is None:
        chunk_size = max(_ELEMENTS_OF_A_CHUNK // max(labels.numel(), weight.shape[1], 1) // 64, 1) * 64
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise OptionError(f"{_OP}: chunk_size must be a positive whole number, not {chunk_size!r}.")
    flat = labels.reshape(-1).long()
    counted = (flat != ignore_index).nonzero()[:, 0]
    rows = hidden.reshape(len(flat), weight.shape[1]).index_select(0, counted)
    losses: Tensor = _Losses.apply(rows, weight, bias, flat[counted], chunk_size)
    if reduction == "none":
        return losses.new_zeros(flat.shape).index_copy(0, counted, losses).view(labels.shape)
    return losses.mean() if reduction == "mean" else losses.sum()


def _check(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, ignore_index: int) -> None:
    check_tensors(
        _OP, hidden=hidden, weight=weight, labels=labels, **({} if bias is None else {"bias": bias})
    )
    if labels.is_floating_point() or labels.is_complex() or labels.dtype is torch.bool:
        raise OperandTypeError(f"{_OP}: labels must be integers, not {labels.dtype}.")
    if weight.dim() != 2 or hidden.shape != (*labels.shape, weight.shape[1]):
        shapes = ", ".join(str(list(each.shape)) for each in (hidden, weight, labels))
        raise OperandError(
            f"{_OP}: hidden, weight and labels must be [..., features], [words, features] and [...], "
            f"not {shapes}."
        )
    words, wide = weight.shape[0], labels.long()
    if bias is not None and bias.shape != (words,):
        raise OperandError(f"{_OP}: bias must have shape [{words}], not {list(bias.shape)}.")
    strays = wide[((wide < 0) | (wide >= words)) & (wide != ignore_index)]
    if len(strays):
        raise OperandError(
            f"{_OP}: labels must be 0 to {words - 1}, or {ignore_index}, not {int(strays[0])}."
        )


def _working_dtype(hidden: Tensor) -> torch.dtype:
    return torch.promote_types(hidden.dtype, torch.float32)


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, size: int
) -> Iterator[tuple[slice, Tensor, Tensor, tuple[Tensor, Tensor]]]:
    """Each chunk's words, its rows of the weight, its logits, and where the labels are among those."""
    # Detached, or autocast would keep its cast of every chunk.
    hidden, weight = hidden.detach(), weight.detach()
    for start in range(0, weight.shape[0], size):
        words = slice(start, start + size)
        rows = weight[words] if hasattr(weight, "qdata") else ordinary_copy(weight[words])
        logits = functional.linear(hidden, rows, None if bias is None else bias.detach()[words])
        tokens = ((labels >= start) & (labels < words.stop)).nonzero()[:, 0]
        yield words, rows, logits.to(_working_dtype(hidden)), (tokens, labels[tokens] - start)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, size: int
    ) -> Tensor:
        chosen = torch.zeros(len(hidden), dtype=_working_dtype(hidden), device=hidden.device)
        # In double, so that rounding does not add up over the chunks.
        totals = torch.full_like(chosen, -torch.inf, dtype=torch.float64)
        for _, _, logits, labelled in _chunks(hidden, weight, bias, labels, size):
            totals = torch.logaddexp(totals, logits.logsumexp(1).double())
            chosen[labelled[0]] = logits[labelled]
        device = hidden.device.type
        ctx.size, ctx.autocast = (
            size,
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)),
        )
        ctx.save_for_backward(hidden, weight, bias, labels, totals.to(chosen.dtype))
        return (totals - chosen).to(chosen.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, totals = ctx.saved_tensors
        for_hidden, for_weight, for_bias, *_ = ctx.needs_input_grad
        grad_hidden = torch.zeros_like(hidden, dtype=totals.dtype) if for_hidden else None
        grad_weight = torch.empty_like(weight) if for_weight else None  # Paged, if the weight is.
        grad_bias = torch.empty_like(bias) if for_bias else None
        with torch.autocast(*ctx.autocast):
            for words, rows, logits, labelled in _chunks(hidden, weight, bias, labels, ctx.size):
                slopes = logits.sub_(totals[:, None]).exp_()
                slopes[labelled] -= 1
                slopes = slopes.mul_(grad[:, None]).to(hidden.dtype)
                if grad_hidden is not None:
                    grad_hidden += slopes @ rows
                if grad_weight is not None:
                    grad_weight[words].copy_(slopes.t() @ hidden)
                if grad_bias is not None:
                    grad_bias[words].copy_(slopes.sum(0))
        return grad_hidden, grad_weight, grad_bias, None, None
