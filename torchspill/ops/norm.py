"""rms_norm."""

import math
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill._sizes import ceil_div
from torchspill.errors import OperandError
from torchspill.ops import native
from torchspill.ops.operands import as_non_negative, check_rows, check_tensors, check_vector
from torchspill.ops.registry import Op, define_composite, is_plain


class RMSNormBuilder(native.KernelBuilder):
    NAME = "rms_norm"
    SOURCES = ("cpu/rms_norm.cpp",)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """``x * rsqrt(mean(x^2, last axis) + eps) * weight``, worked in float32, in the dtype of ``x``."""
    eps = as_non_negative("rms_norm", "eps", eps)
    if is_plain(x, weight):
        return _fused.directly(x, weight, eps)  # type: ignore[no-any-return]
    check_tensors("rms_norm", x=x, weight=weight)
    return (_exported if torch.compiler.is_exporting() else _fused)(x, weight, eps)  # type: ignore[no-any-return]


def _check(x: Tensor, weight: Tensor) -> None:
    check_rows("rms_norm", "x", x)
    check_vector("rms_norm", "weight", weight, x.shape[-1], x)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps)


def _reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check(x, weight)
    values = x.float()
    return (values * _inverse_rms(values, eps) * weight.float()).to(x.dtype).contiguous()


def _reference_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = _inverse_rms(x.float(), eps)
    normalized, weighted = x.float() * scale, grad.float() * weight.float()
    grad_x = (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)) * scale
    grad_weight = (grad.float() * normalized).sum_to_size(weight.shape)
    return grad_x.to(x.dtype).contiguous(), grad_weight.to(weight.dtype).contiguous()


def _forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    kernels = native.kernels_for(RMSNormBuilder, x)
    if kernels is None:
        return _reference(x, weight, eps)
    _check(x, weight)
    out, (*leading, width) = native.new_output(x.shape, x.dtype, x.device), x.shape
    kernels._call(
        "rms_norm", x.contiguous(), x.dtype, native.as_floats(weight), out, math.prod(leading), width, eps
    )
    return out


def _forward_fake(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check(x, weight)
    return x.new_empty(x.shape)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check(x, weight)
    if (grad.shape, grad.dtype, grad.device) != (x.shape, x.dtype, x.device):
        raise OperandError(
            f"rms_norm: the gradient must be like x, {x.dtype} {list(x.shape)} on {x.device}, "
            f"not {grad.dtype} {list(grad.shape)} on {grad.device}."
        )
    kernels = native.kernels_for(RMSNormBuilder, x)
    if kernels is None:
        return _reference_backward(grad, x, weight, eps)
    grad_x, rows, width = native.new_output(x.shape, x.dtype, x.device), math.prod(x.shape[:-1]), x.shape[-1]
    arguments = (
        "rms_norm_backward",
        grad.contiguous(),
        x.contiguous(),
        x.dtype,
        native.as_floats(weight),
        grad_x,
    )
    if x.is_cpu:
        grad_weight = native.new_output(weight.shape, torch.float32)
        kernels._call(*arguments, grad_weight, rows, width, eps)
        return grad_x, grad_weight.to(weight.dtype)
    # Enough to fill a GPU. They depend on the shape alone, so the sum's bits do too.
    partial_sums = native.new_output((min(ceil_div(rows, 4), 1024), width), torch.float32, x.device)
    kernels._call(*arguments, partial_sums, len(partial_sums), rows, width, eps)
    return grad_x, partial_sums.sum(0).to(weight.dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Second derivatives need a backward that autograd can see into.
    backward = (
        _reference_backward if torch.is_grad_enabled() or private.is_transforming() else _fused_backward
    )
    x, weight = ctx.saved_tensors
    return *backward(grad, x, weight, ctx.eps), None


_fused = Op(
    "rms_norm_fused(Tensor x, Tensor weight, float eps) -> Tensor",
    _forward,
    _forward_fake,
    save=_save,
    backward=_gradients,
    transformable=_reference,
)
_fused_backward = Op(
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    _backward,
    lambda grad, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
)
# An exported graph holds this op, which runs the kernel, and decomposes into torch's own ops.
_exported = define_composite(
    "rms_norm(Tensor x, Tensor weight, float eps=1e-05) -> Tensor",
    lambda x, weight, eps=1e-5: (_reference if torch.compiler.is_exporting() else _fused)(x, weight, eps),
)
