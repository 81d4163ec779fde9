"""llm_int8_linear: integer products, except in the input's outlier columns."""

import torch
from torch import Tensor

from torchspill.ops import cublas, native
from torchspill.ops.kernels import Kernels
from torchspill.ops.operands import as_non_negative, as_rows
from torchspill.ops.quantized import weight_only
from torchspill.ops.quantized.codes import Codes, QuantizedLinearBuilder, round_half_away
from torchspill.ops.registry import Op
from torchspill.ops.tiles import tiles

_OP = "llm_int8_linear"
_MOST_COLUMNS_FOR_INT32 = (2**31 - 1) // (127 * 128)


def llm_int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    threshold: float = 6.0,
) -> Tensor:
    """``x`` [..., K] times int8 codes [N, K] with scales [N], plus ``bias``, in the dtype of ``x``.

    Columns of ``x`` with a magnitude above ``threshold`` are multiplied in floating point, and the others are
    rounded to 8 bits, row by row. The gradient passes straight through that rounding.
    """
    weight_only.check_linear_tensors(_OP, x, weight, bias, weight_scale)
    threshold = as_non_negative(_OP, "threshold", threshold)
    return _op(x, weight, bias, weight_scale, threshold)  # type: ignore[no-any-return]


def _checked(x: Tensor, codes: Tensor, bias: Tensor | None, scale: Tensor) -> Codes:
    weight = Codes.checked(_OP, codes, scale, int4=False, group_size=-1)
    weight_only.check_input(_OP, x, weight.columns, weight, bias)
    return weight


def _reference(x: Tensor, weight: Codes, bias: Tensor | None, threshold: float) -> Tensor:
    if not x.numel():
        return weight_only.reference(x, weight, bias)
    rows = as_rows(x).contiguous().float()
    above = rows.abs() > threshold
    outliers = above.any(0)
    ranges = torch.where(above, 0, rows.abs()).amax(1, keepdim=True)
    # Doubles hold the sums exactly, and every device can multiply them.
    rounded = torch.where(outliers, 0, round_half_away(rows * 127 / ranges, 127)).double()
    sums = rows.new_empty((len(rows), weight.channels))
    for tile in tiles(*weight.shape):
        sums[:, tile] = rounded @ weight.codes[tile].double().t()
    out = sums * (ranges / 127) * weight.scales.float()
    out = out + weight_only.reference(torch.where(outliers, rows, 0), weight, bias)
    # Autograd would refuse in-place changes to a view.
    return out.view(*x.shape[:-1], weight.channels).to(x.dtype, copy=True)


def _straight_through(
    x: Tensor, codes: Tensor, bias: Tensor | None, scale: Tensor, threshold: float
) -> Tensor:
    weight = _checked(x, codes, bias, scale)
    unrounded = weight_only.reference(x, weight, bias)
    return _reference(x, weight, bias, threshold).detach() + (unrounded - unrounded.detach())


def _multiply_outliers(rows: Tensor, outliers: Tensor, weight: Codes, bias: Tensor | None) -> Tensor | None:
    """In float32, with the bias. With no outliers it is only that."""
    columns = outliers.nonzero()[:, 0]
    if not len(columns):
        return None if bias is None else native.as_floats(bias)
    if len(columns) > weight.columns // 8:  # Gathering would cost more than multiplying by zeros.
        return weight_only.multiply(torch.where(outliers, rows, 0).float(), weight, bias)
    gathered = weight._replace(codes=weight.codes.gather(1, columns.expand(weight.channels, -1)))
    return weight_only.multiply(rows[:, columns].float(), gathered, bias)


def _multiply_rounded(
    kernels: Kernels, rows: Tensor, outliers: Tensor, threshold: float, weight: Codes
) -> Tensor:
    """On a GPU, in float32."""
    codes = cublas.blank_int8_rows(len(rows), weight.columns, rows.device)
    steps = native.new_output((len(rows), 1), torch.float32, rows.device)
    kernels._call(
        "quantize_rows", rows, rows.dtype, *rows.shape, outliers, threshold, codes, codes.shape[1], steps
    )
    return (cublas.multiply_int8(codes, weight.codes)[: len(rows)] * steps).mul_(weight.scales.float())


def _linear(x: Tensor, codes: Tensor, bias: Tensor | None, scale: Tensor, threshold: float) -> Tensor:
    weight = _checked(x, codes, bias, scale)
    kernels = native.kernels_for(QuantizedLinearBuilder, x)
    if (
        kernels is None
        or weight.columns > _MOST_COLUMNS_FOR_INT32
        or not (x.is_cpu or x.numel() * weight.channels)
    ):
        return _reference(x, weight, bias, threshold)
    rows, outliers = as_rows(x).contiguous(), native.new_output((weight.columns,), torch.bool, x.device)
    kernels._call("find_outliers", rows, x.dtype, *rows.shape, threshold, outliers)
    addend = _multiply_outliers(rows, outliers, weight, bias)
    if not x.is_cpu:
        product = _multiply_rounded(kernels, rows, outliers, threshold, weight)
        out = native.new_output((*x.shape[:-1], weight.channels), x.dtype, x.device)
        return out.copy_((product if addend is None else product.add_(addend)).view(out.shape))
    addend_stride = weight.channels if addend is not None and addend.dim() == 2 else 0
    out = native.new_output((*x.shape[:-1], weight.channels), x.dtype)
    quantized = weight.for_kernel()[:4]
    kernels._call(_OP, rows, x.dtype, len(rows), *quantized, outliers, threshold, addend, addend_stride, out)
    return out


def _linear_fake(x: Tensor, codes: Tensor, bias: Tensor | None, scale: Tensor, threshold: float) -> Tensor:
    return x.new_empty((*x.shape[:-1], _checked(x, codes, bias, scale).channels))


_op = Op(
    f"{_OP}(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, float threshold) -> Tensor",
    _linear,
    _linear_fake,
    save=weight_only.save_linear,
    backward=lambda ctx, grad: weight_only.linear_gradients(_OP, ctx, grad, "int8", -1),
    transformable=_straight_through,
)
