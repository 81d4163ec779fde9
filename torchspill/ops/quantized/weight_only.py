"""weight_only_linear, and its gradients."""

import math
from typing import Any

from torch import Tensor

from torchspill.errors import OperandError, OptionError
from torchspill.ops import cublas, native
from torchspill.ops.kernels import Kernels
from torchspill.ops.operands import bias_gradient, check_device, check_rows, check_tensors, check_vector
from torchspill.ops.quantized.codes import (
    Codes,
    QuantizedLinearBuilder,
    check_group_size,
    refuse_scale_gradient,
)
from torchspill.ops.registry import Op, is_plain
from torchspill.ops.tiles import multiply_by_tiles

_OP = "weight_only_linear"


def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
) -> Tensor:
    """``x`` [..., K] times what ``weight_quantize`` made, plus ``bias``: [..., N] in the dtype of ``x``.

    ``weight_scale`` is required. ``weight_dtype`` is "int8" or "int4". ``arch`` changes nothing.
    """
    if is_plain(x, weight, weight_scale, x if bias is None else bias):
        return _linear_op.directly(x, weight, bias, weight_scale, weight_dtype, group_size)  # type: ignore[no-any-return]
    _check_options(weight_dtype, group_size)
    check_linear_tensors(_OP, x, weight, bias, weight_scale)
    return _linear_op(x, weight, bias, weight_scale, weight_dtype, group_size)  # type: ignore[no-any-return]


def check_linear_tensors(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> None:
    check_tensors(op, x=x, weight=weight, weight_scale=scale, **({} if bias is None else {"bias": bias}))


def check_input(op: str, x: Tensor, width: int, weight: Codes, bias: Tensor | None) -> None:
    check_rows(op, "x", x)
    check_device(op, "weight", weight.codes, x)
    if x.shape[-1] != width:
        raise OperandError(
            f"{op}: for a weight with K = {weight.columns} and N = {weight.channels}, "
            f"x must have shape [..., {width}], not {list(x.shape)}."
        )
    if bias is not None:
        check_vector(op, "bias", bias, weight.channels, x)


def _check_options(weight_dtype: str, group_size: int) -> None:
    if weight_dtype not in ("int8", "int4"):
        raise OptionError(f'{_OP}: weight_dtype must be "int8" or "int4", not {weight_dtype!r}.')
    check_group_size(_OP, group_size)


def _codes(codes: Tensor, scale: Tensor, weight_dtype: str, group_size: int) -> Codes:
    _check_options(weight_dtype, group_size)
    return Codes.checked(_OP, codes, scale, weight_dtype == "int4", group_size)


def _checked(x: Tensor, codes: Tensor, bias: Tensor | None, scale: Tensor, *options: Any) -> Codes:
    weight = _codes(codes, scale, *options)
    check_input(_OP, x, weight.columns, weight, bias)
    return weight


def reference(x: Tensor, weight: Codes, bias: Tensor | None) -> Tensor:
    return multiply_by_tiles(x, weight.shape, weight.dense, bias, transpose=True)


def multiply(x: Tensor, weight: Codes, bias: Tensor | None) -> Tensor:
    """The operands have been checked."""
    kernels = native.kernels_for(QuantizedLinearBuilder, x)
    if kernels is None:
        return reference(x, weight, bias)
    if not (x.is_cpu or cublas.has_few_rows(x)):
        return _multiply_in_tiles(kernels, x, weight, bias, transpose=True)
    out = native.new_output((*x.shape[:-1], weight.channels), x.dtype, x.device)
    bias = None if bias is None else native.as_floats(bias)
    kernels._call(_OP, x.contiguous(), x.dtype, math.prod(x.shape[:-1]), *weight.for_kernel(), bias, out)
    return out


def _multiply_in_tiles(
    kernels: Kernels, x: Tensor, weight: Codes, bias: Tensor | None, transpose: bool
) -> Tensor:
    quantized = weight.for_kernel()

    def decode(first: int, tile: Tensor) -> None:
        kernels._call("weight_tile", *quantized, first, len(tile), tile, tile.dtype)

    return cublas.multiply_in_tiles(x, weight.shape, decode, bias, transpose)


def _linear(x: Tensor, codes: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return multiply(x, _checked(x, codes, bias, *rest), bias)


def _linear_fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _checked(x, *rest).channels))


def _checked_for_gradient(grad: Tensor, *quantized: Any) -> Codes:
    weight = _codes(*quantized)
    check_input(f"{_OP}'s backward", grad, weight.channels, weight, None)
    return weight


def _input_gradient_reference(grad: Tensor, *quantized: Any) -> Tensor:
    weight = _checked_for_gradient(grad, *quantized)
    return multiply_by_tiles(grad, weight.shape, weight.dense, None, transpose=False)


def _input_gradient(grad: Tensor, *quantized: Any) -> Tensor:
    kernels = native.kernels_for(QuantizedLinearBuilder, grad)
    if kernels is None:
        return _input_gradient_reference(grad, *quantized)
    weight = _checked_for_gradient(grad, *quantized)
    if not grad.is_cpu:
        return _multiply_in_tiles(kernels, grad, weight, None, transpose=False)
    shape = (*grad.shape[:-1], weight.columns)
    out, rows = native.new_output(shape, grad.dtype), math.prod(shape[:-1])
    kernels._call(
        "weight_only_input_gradient", grad.contiguous(), grad.dtype, rows, *weight.for_kernel(), out
    )
    return out


def multiply_untransposed(
    x: Tensor, codes: Tensor, scale: Tensor, weight_dtype: str, group_size: int
) -> Tensor:
    """``x`` [..., N] times the [N, K] weight."""
    return _input_gradient_op(x, codes, scale, weight_dtype, group_size)  # type: ignore[no-any-return]


def save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, bias, scale, *ctx.options = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(codes, scale)


def linear_gradients(op: str, ctx: Any, grad: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    """For an op whose arguments begin x, weight, bias, scale."""
    for_x, _, for_bias, for_scale, *_ = ctx.needs_input_grad
    if for_scale:
        refuse_scale_gradient(op)
    grad_x = _input_gradient_op(grad, *ctx.saved_tensors, *options) if for_x else None
    grad_bias = bias_gradient(grad, ctx.bias_dtype) if for_bias else None
    return grad_x, None, grad_bias, None, *(None for _ in ctx.options)


def _save_input_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scale, *ctx.options = inputs
    ctx.save_for_backward(codes, scale)


def _second_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scale = ctx.saved_tensors
    return _linear_op(grad, codes, None, scale, *ctx.options), None, None, None, None


_OPTIONS = "str weight_dtype, int group_size"
_linear_op = Op(
    f"{_OP}(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, {_OPTIONS}) -> Tensor",
    _linear,
    _linear_fake,
    save=save_linear,
    backward=lambda ctx, grad: linear_gradients(_OP, ctx, grad, *ctx.options),
    transformable=lambda x, codes, bias, *rest: reference(x, _checked(x, codes, bias, *rest), bias),
)
_input_gradient_op = Op(
    f"weight_only_input_gradient(Tensor grad, Tensor weight, Tensor weight_scale, {_OPTIONS}) -> Tensor",
    _input_gradient,
    lambda grad, codes, *_: grad.new_empty((*grad.shape[:-1], codes.shape[1])),
    save=_save_input_gradient,
    backward=_second_derivative,
    transformable=_input_gradient_reference,
)
