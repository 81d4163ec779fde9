"""Some of torch's ops and derivatives take another path for any tensor subclass, with other bits or none.

Those that are known to differ are given ordinary copies of their paged operands.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.op_facts import Call, facts_of
from torchspill.memory.paged.tensor import PagedTensor, differentiable_copy


def _all(call: Call) -> list[Tensor]:
    return [tensor for _, tensor in call.tensors()]


def _if_differentiated(call: Call) -> list[Tensor]:
    """Only the derivative branches, on what the op saves."""
    tensors = _all(call)
    return tensors if torch.is_grad_enabled() and any(t.requires_grad for t in tensors) else []


def _batch_of_one(call: Call) -> list[Tensor]:
    """A subclass is folded into a matrix, as only a tensor that needs a gradient otherwise is."""
    a, b = call.args[:2]
    if a.dim() == b.dim() == 3 and not (a.is_nested or b.is_nested) and a.shape[0] != b.shape[0]:
        return [tensor for tensor in (a, b) if tensor.shape[0] == 1 and not tensor.requires_grad]
    return []


def _smoothed_weights(call: Call) -> list[Tensor]:
    arguments = dict(call.arguments())
    return [arguments["weight"]] if arguments.get("label_smoothing") else []


def _indices(call: Call) -> list[Tensor]:
    """They are read by address."""
    return [call.args[1]]


# Each op, and the operands that must be ordinary.
_BRANCHING: dict[str, Callable[[Call], list[Tensor]]] = {
    "linalg_eigvalsh.default": _all,
    "linalg_eigvals.default": _all,
    "linalg_svdvals.default": _all,
    "linalg_matrix_rank": _all,
    "cross_entropy_loss.default": _smoothed_weights,
    "matmul": _batch_of_one,
    "tensor_split.tensor_indices_or_sections": _indices,
    "prod.default": _if_differentiated,
    "prod.dim_int": _if_differentiated,
    "cumprod.default": _if_differentiated,
    "max.default": _if_differentiated,
    "min.default": _if_differentiated,
    "median.default": _if_differentiated,
    "nanmedian.default": _if_differentiated,
    "ormqr.default": _if_differentiated,
    "linalg_householder_product.default": _if_differentiated,
    "masked_fill.Tensor": _if_differentiated,
}


def handlers() -> Iterator[tuple[private.Op, Callable[..., Any]]]:
    for key, choose in _BRANCHING.items():
        name, _, overload = key.partition(".")
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, each) for each in ([overload] if overload else packet.overloads())):
            yield op, functools.partial(_run, op, choose)


def _run(op: private.Op, choose: Callable[[Call], list[Tensor]], _: bool, args: Any, kwargs: Any) -> Any:
    call = Call(facts_of(op), args, kwargs)
    if not any(isinstance(tensor, PagedTensor) for tensor in _all(call)) or private.is_making_a_graph():
        return NotImplemented
    if not (paged := {id(tensor): tensor for tensor in choose(call) if isinstance(tensor, PagedTensor)}):
        return NotImplemented
    copies = {key: differentiable_copy(tensor) for key, tensor in paged.items()}
    result = call.with_tensors(lambda tensor: copies.get(id(tensor), tensor)).run()
    for name, tensor in call.tensors():
        if name in call.facts.written and id(tensor) in copies:
            result = tensor.resize_as_(result).copy_(result)
    return result
