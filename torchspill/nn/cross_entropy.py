"""Cross entropy over a large vocabulary, without the logits.

torch's own ``linear_cross_entropy`` is newer than 2.11, and takes the weight whole.
"""

from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.errors import OperandError, OperandTypeError, OptionError
from torchspill.nn.head import Head
from torchspill.ops.operands import check_tensors

_OP = "chunked_cross_entropy"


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
        weight: [words, features]. It may be paged, quantized, or sharded by FSDP2.
        labels: [...], integers. They are not shifted.
        chunk_size: The words to take at a time. By default, about 8 MiB of logits or of the weight.
    """
    _check(hidden, weight, labels, bias)
    if reduction not in ("mean", "sum", "none"):
        raise OptionError(f'{_OP}: reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise OptionError(f"{_OP}: chunk_size must be a positive whole number, not {chunk_size!r}.")
    head = Head.of(hidden, _gathered(weight, hidden), None if bias is None else _gathered(bias, hidden))
    return cross_entropy_of(head, labels, ignore_index, reduction, chunk_size)


@private.never_compiled  # Its sizes depend on the labels, and the compiler of torch 2.11 fails on a Head.
def cross_entropy_of(
    head: Head, labels: Tensor, ignore_index: int, reduction: str, chunk_size: int | None = None
) -> Tensor:
    flat, words = labels.reshape(-1).long(), len(head.words)
    counted = (flat != ignore_index).nonzero()[:, 0]
    head, targets = head.part(counted).gathered(), flat[counted]
    if len(strays := targets[(targets < 0) | (targets >= words)]):
        raise OperandError(
            f"{_OP}: labels must be 0 to {words - 1}, or {ignore_index}, not {int(strays[0])}."
        )
    losses: Tensor = _Losses.apply(head, targets, chunk_size, *head.tensors())
    if reduction == "none":
        return losses.new_zeros(flat.shape).index_copy(0, counted, losses).view(labels.shape)
    return losses.mean() if reduction == "mean" else losses.sum()


def _gathered(tensor: Any, hidden: Tensor) -> Tensor:
    """A shard is gathered and cast, and its gradient is averaged over the ranks, all as FSDP2 would."""
    if not private.is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    from torch.distributed.tensor import Partial

    if hasattr(local := private.local_part(tensor), "qdata"):
        raise OperandError(
            f"{_OP}: the weight is a shard of {local.format}, which only FSDP2 can gather. Call this in the "  # type: ignore[attr-defined]
            "forward of the module that was given to fully_shard, or use torchspill.hf.use_chunked_loss."
        )
    whole: Tensor = tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)
    return whole if torch.is_autocast_enabled(hidden.device.type) else whole.to(hidden.dtype)


def _check(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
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
    if bias is not None and bias.shape != (len(weight),):
        raise OperandError(f"{_OP}: bias must have shape [{len(weight)}], not {list(bias.shape)}.")


def _labelled(labels: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in a chunk, or else the nearest, and which of the two."""
    columns = labels[:, None] - words.start
    nearest = columns.clamp(0, words.stop - words.start - 1)
    return nearest, nearest == columns


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, labels: Tensor, size: int | None, *tensors: Tensor | None) -> Tensor:
        # In double, so that rounding does not add up over the chunks.
        totals = torch.full((len(labels), 1), -torch.inf, dtype=torch.float64, device=labels.device)
        chosen = _widened(head.products[0].hidden.new_zeros(totals.shape))
        for words, narrow in head.chunks(size):
            logits, (columns, is_here) = _widened(narrow), _labelled(labels, words)
            totals = torch.logaddexp(totals, logits.logsumexp(1, keepdim=True).double())
            chosen = logits.gather(1, columns).where(is_here, chosen)
        ctx.head, ctx.size = head.over(()), size
        ctx.save_for_backward(labels, totals.to(chosen.dtype), *tensors)
        return (totals - chosen)[:, 0].to(chosen.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        labels, totals, *tensors = ctx.saved_tensors

        def slopes_of(words: slice, logits: Tensor) -> Tensor:
            slopes, (columns, is_here) = (logits - totals).exp_(), _labelled(labels, words)
            return slopes.scatter_add_(1, columns, -is_here.to(slopes.dtype)).mul_(grad[:, None])  # type: ignore[no-any-return]

        return (
            None,
            None,
            None,
            *ctx.head.over(tensors).gradients(ctx.needs_input_grad[3:], slopes_of, ctx.size),
        )
