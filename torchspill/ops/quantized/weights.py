"""weight_quantize and weight_dequantize."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchspill.errors import OperandError, OptionError
from torchspill.ops import native
from torchspill.ops.operands import check_dtype, check_tensors
from torchspill.ops.quantized.codes import (
    Codes,
    QuantizedLinearBuilder,
    check_group_size,
    group_count,
    refuse_scale_gradient,
    round_half_away,
)
from torchspill.ops.registry import Op
from torchspill.ops.tiles import tiles

_INT8, _INT4 = "weight_only_int8", "weight_only_int4"
_LARGEST_CODE = {_INT8: 127, _INT4: 7, "llm.int8": 127}


def weight_quantize(
    x: Tensor, algo: str = _INT8, arch: int | None = None, group_size: int = -1, *, pack: bool = False
) -> tuple[Tensor, Tensor]:
    """From a [K, N] weight, int8 codes [N, K] and float32 scales, [N] or [ceil(K / group_size), N].

    ``pack`` puts two int4 channels in each byte, giving [N / 2, K]. ``arch`` changes nothing.
    """
    check_tensors("weight_quantize", x=x)
    _check_options("weight_quantize", algo, group_size)
    return _quantize_op(x.detach(), algo, group_size, bool(pack))  # type: ignore[no-any-return]


def weight_dequantize(
    x: Tensor,
    scale: Tensor,
    algo: str = _INT8,
    out_dtype: torch.dtype | str | None = None,
    group_size: int = -1,
) -> Tensor:
    """The [K, N] weight that codes and scales stand for, in float32 unless told."""
    check_tensors("weight_dequantize", x=x, scale=scale)
    _check_options("weight_dequantize", algo, group_size)
    dtype = getattr(torch, out_dtype, out_dtype) if isinstance(out_dtype, str) else out_dtype
    dtype = torch.float32 if dtype is None else dtype
    check_dtype("weight_dequantize", "out_dtype", dtype)
    return _dequantize_op(x, scale, algo, dtype, group_size)  # type: ignore[no-any-return]


def _check_options(op: str, algo: str, group_size: int) -> None:
    if not isinstance(algo, str) or algo not in _LARGEST_CODE:
        raise OptionError(f"{op}: algo must be {' or '.join(map(repr, _LARGEST_CODE))}, not {algo!r}.")
    check_group_size(op, group_size)


def _quantized_shapes(x: Tensor, algo: str, group_size: int, pack: bool) -> tuple[list[int], list[int]]:
    _check_options("weight_quantize", algo, group_size)
    check_dtype("weight_quantize", "x", x.dtype)
    if x.dim() != 2:
        raise OperandError(f"weight_quantize: x must have shape [K, N], not {list(x.shape)}.")
    columns, channels = x.shape
    if pack and algo != _INT4:
        raise OptionError(f"weight_quantize: pack=True needs algo={_INT4!r}, not {algo!r}.")
    if pack and channels % 2:
        raise OperandError(f"weight_quantize: pack=True needs an even N, and x has shape {list(x.shape)}.")
    scales = [channels] if group_size == -1 else [group_count(columns, group_size), channels]
    return [channels // 2 if pack else channels, columns], scales


def _quantize_fake(x: Tensor, algo: str, group_size: int, pack: bool) -> tuple[Tensor, Tensor]:
    codes, scales = _quantized_shapes(x, algo, group_size, pack)
    return x.new_empty(codes, dtype=torch.int8), x.new_empty(scales, dtype=torch.float32)


def _quantize(x: Tensor, algo: str, group_size: int, pack: bool) -> tuple[Tensor, Tensor]:
    codes_shape, scales_shape = _quantized_shapes(x, algo, group_size, pack)
    kernels = native.kernels_for(QuantizedLinearBuilder, x)
    if kernels is None or not x.numel():
        return _quantize_reference(x, algo, group_size, pack)
    codes = native.new_output(codes_shape, torch.int8, x.device)
    scales = native.new_output(scales_shape, torch.float32, x.device)
    weight = Codes(codes, scales, group_size, pack)
    channels_first = x.t().is_contiguous() or not x.is_cpu  # As in linear.weight.t().
    source = (x.t() if channels_first else x).contiguous()
    kernels._call(
        "weight_quantize", source, x.dtype, channels_first, *weight.for_kernel(), _LARGEST_CODE[algo]
    )
    return codes, scales


def _quantize_reference(x: Tensor, algo: str, group_size: int, pack: bool) -> tuple[Tensor, Tensor]:
    all_codes, all_scales = _quantize_fake(x, algo, group_size, pack)
    if not x.numel():
        return all_codes, all_scales.zero_()
    (columns, channels), limit = x.shape, _LARGEST_CODE[algo]
    group = columns if group_size == -1 else group_size
    # A tensor, because CUDA divides by a number by multiplying by its reciprocal.
    divisor = all_scales.new_full((), limit)
    for tile in tiles(channels, columns):
        groups = functional.pad(x[:, tile].t().float(), (0, -columns % group)).unflatten(1, (-1, group))
        scales = groups.abs().amax(-1, keepdim=True) / divisor
        codes = round_half_away(torch.where(scales == 0, 0, groups / scales), limit)
        codes = codes.flatten(1)[:, :columns].to(torch.int8)
        torch.atleast_2d(all_scales)[:, tile] = scales[..., 0].t()
        if pack:
            all_codes[tile.start // 2 : tile.stop // 2] = (codes[0::2] & 15) + 16 * codes[1::2]
        else:
            all_codes[tile] = codes
    return all_codes, all_scales


def _checked_codes(x: Tensor, scale: Tensor, algo: str, out_dtype: torch.dtype, group_size: int) -> Codes:
    _check_options("weight_dequantize", algo, group_size)
    check_dtype("weight_dequantize", "out_dtype", out_dtype)
    return Codes.checked("weight_dequantize", x, scale, algo == _INT4, group_size)


def _dequantize_fake(x: Tensor, scale: Tensor, algo: str, out_dtype: torch.dtype, group_size: int) -> Tensor:
    weight = _checked_codes(x, scale, algo, out_dtype, group_size)
    return x.new_empty((weight.columns, weight.channels), dtype=out_dtype)


def _dequantize(x: Tensor, scale: Tensor, algo: str, out_dtype: torch.dtype, group_size: int) -> Tensor:
    weight = _checked_codes(x, scale, algo, out_dtype, group_size)
    kernels = native.kernels_for(QuantizedLinearBuilder, x)
    if kernels is None:
        out = x.new_empty((weight.columns, weight.channels), dtype=out_dtype)
        for tile in tiles(*weight.shape):
            out[:, tile] = weight.dense(tile).t()
    else:
        out = native.new_output((weight.columns, weight.channels), out_dtype, x.device)
        kernels._call("weight_dequantize", *weight.for_kernel(), out, out_dtype)
    return out


def _dequantize_backward(ctx: Any, grad: Tensor) -> None:
    refuse_scale_gradient("weight_dequantize")


_quantize_op = Op(
    "weight_quantize(Tensor x, str algo, int group_size, bool pack) -> (Tensor, Tensor)",
    _quantize,
    _quantize_fake,
)
_dequantize_op = Op(
    "weight_dequantize(Tensor x, Tensor scale, str algo, ScalarType out_dtype, int group_size) -> Tensor",
    _dequantize,
    _dequantize_fake,
    backward=_dequantize_backward,
)
