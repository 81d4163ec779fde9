"""apply_per_channel_scale, which smooths an input before it is quantized."""

import math
from typing import Any

from torch import Tensor

from torchspill.ops import native
from torchspill.ops.operands import check_rows, check_tensors, check_vector
from torchspill.ops.quantized.codes import QuantizedLinearBuilder
from torchspill.ops.registry import Op

_OP = "apply_per_channel_scale"


def apply_per_channel_scale(x: Tensor, scales: Tensor) -> Tensor:
    """``x[..., k] * scales[k]``, in the dtype of ``x``."""
    check_tensors(_OP, x=x, scales=scales)
    return _op(x, scales)  # type: ignore[no-any-return]


def _check(x: Tensor, scales: Tensor) -> None:
    check_rows(_OP, "x", x)
    check_vector(_OP, "scales", scales, x.shape[-1], x)


def _reference(x: Tensor, scales: Tensor) -> Tensor:
    _check(x, scales)
    return (x.float() * scales.float()).to(x.dtype).contiguous()


def _scale(x: Tensor, scales: Tensor) -> Tensor:
    kernels = native.kernels_for(QuantizedLinearBuilder, x)
    if kernels is None:
        return _reference(x, scales)
    _check(x, scales)
    out, sizes = native.new_output(x.shape, x.dtype, x.device), (math.prod(x.shape[:-1]), x.shape[-1])
    kernels._call(_OP, x.contiguous(), x.dtype, native.as_floats(scales), out, *sizes)
    return out


def _fake(x: Tensor, scales: Tensor) -> Tensor:
    _check(x, scales)
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, scales = inputs
    ctx.save_for_backward(x if scales.requires_grad else None, scales)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (x, scales), (for_x, for_scales) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _op(grad, scales) if for_x else None,
        (grad.float() * x.float()).sum_to_size(scales.shape).to(scales.dtype) if for_scales else None,
    )


_op = Op(
    f"{_OP}(Tensor x, Tensor scales) -> Tensor",
    _scale,
    _fake,
    save=_save,
    backward=_gradients,
    transformable=_reference,
)
