"""The ops on packed blocks: a product that never holds the dense weight, and dequantization."""

import math
from typing import Any

import torch
from torch import Tensor

from torchspill.errors import OperandError
from torchspill.ops import cublas, native
from torchspill.ops.ggml import GGMLBuilder, GGMLInt8Builder
from torchspill.ops.kernels import Argument, Kernels
from torchspill.ops.operands import (
    FLOATS,
    bias_gradient,
    check_device,
    check_dtype,
    check_rows,
    check_tensors,
    check_vector,
)
from torchspill.ops.registry import Op, is_plain
from torchspill.ops.tiles import multiply_by_tiles
from torchspill.quant import rounding
from torchspill.quant.blocks import decode
from torchspill.quant.formats import Format, stored_format

_OP = "A product with a QTensor"
_VALUES_AT_ONCE = 1 << 20


def dense_shape(qdata: Tensor, format: Format) -> tuple[int, ...]:
    check_dtype("QTensor", "qdata", qdata.dtype, (torch.uint8,))
    shape = qdata.shape
    if not shape or shape[-1] % format.nbytes:
        raise OperandError(
            f"QTensor: rows of {format.name} are blocks of {format.nbytes} bytes, "
            f"but qdata has shape {list(shape)}."
        )
    return (*shape[:-1], shape[-1] // format.nbytes * format.block)


def multiply(x: Tensor, qdata: Tensor, bias: Tensor | None, format: Format, transpose: bool) -> Tensor:
    """``x`` times the weight or its transpose, plus ``bias``, in the dtype of ``x``."""
    operands = x, qdata, bias, format.name, transpose, rounds_input(format)
    if is_plain(x, qdata, x if bias is None else bias):
        return _matmul_op.directly(*operands)  # type: ignore[no-any-return]
    check_tensors(_OP, x=x, qdata=qdata, **({} if bias is None else {"bias": bias}))
    return _matmul_op(*operands)  # type: ignore[no-any-return]


def dequantize(qdata: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return _dequantize_op(qdata, format.name, dtype if dtype in FLOATS else torch.float32).to(dtype)  # type: ignore[no-any-return]


def library_for(tensor: Tensor, format: Format) -> Kernels | None:
    return native.kernels_for(GGMLBuilder, tensor) if format.planes else None


def rounds_input(format: Format) -> bool:
    return rounding.rounds_input() and format.dtype is None


def integer_library_for(tensor: Tensor, format: Format) -> Kernels | None:
    """Without one, the input is rounded in PyTorch and multiplied in floats."""
    return native.library_of(GGMLInt8Builder) if tensor.is_cpu and format.planes else None  # type: ignore[no-any-return]


def _checked(
    x: Tensor, qdata: Tensor, bias: Tensor | None, format: Format, transpose: bool
) -> tuple[int, ...]:
    """The weight's shape."""
    shape = dense_shape(qdata, format)
    check_rows(_OP, "the input", x)
    check_device(_OP, "the weight", qdata, x)
    if len(shape) != 2:
        raise OperandError(f"{_OP}: the weight must have two dimensions, not shape {list(shape)}.")
    if x.shape[-1] != shape[transpose]:
        raise OperandError(
            f"{_OP}: for a weight of shape {list(shape)}, the input must have shape "
            f"[..., {shape[transpose]}], not {list(x.shape)}."
        )
    if bias is not None:
        check_vector(_OP, "the bias", bias, shape[not transpose], x)
    return shape


def _matmul_fake(
    x: Tensor, qdata: Tensor, bias: Tensor | None, name: str, transpose: bool, round_input: bool = False
) -> Tensor:
    shape = _checked(x, qdata, bias, stored_format(name), transpose)
    return x.new_empty((*x.shape[:-1], shape[not transpose]))


def matmul_reference(
    x: Tensor, qdata: Tensor, bias: Tensor | None, name: str, transpose: bool, round_input: bool = False
) -> Tensor:
    format = stored_format(name)
    shape = _checked(x, qdata, bias, format, transpose)

    def tile_of(channels: slice) -> Tensor:
        return _dequantize_reference(qdata[channels], format, torch.float32)

    return multiply_by_tiles(rounding.rounded(x) if round_input else x, shape, tile_of, bias, transpose).to(
        x.dtype
    )


def matmul(
    x: Tensor, qdata: Tensor, bias: Tensor | None, name: str, transpose: bool, round_input: bool = False
) -> Tensor:
    format = stored_format(name)
    rounding.note_product()
    kernels = integer_library_for(x, format) if round_input else library_for(x, format)
    if kernels is None and round_input:
        _checked(x, qdata, bias, format, transpose)
        return matmul(rounding.rounded(x), qdata, bias, name, transpose).to(x.dtype)
    if kernels is None:
        return matmul_reference(x, qdata, bias, name, transpose)
    shape, leading = _checked(x, qdata, bias, format, transpose), x.shape[:-1]
    blocks = _for_kernel(qdata)
    if not (x.is_cpu or (transpose and cublas.has_few_rows(x))):

        def fill(first: int, tile: Tensor) -> None:
            kernels._call("ggml_dequantize", blocks[first:], format.ggml_id, tile.numel(), tile, tile.dtype)

        return cublas.multiply_in_tiles(x, shape, fill, bias, transpose)
    out = native.new_output((*leading, shape[not transpose]), x.dtype, x.device)
    inputs: tuple[Argument, ...] = x.contiguous(), x.dtype, math.prod(leading), blocks, format.ggml_id, *shape
    bias = None if bias is None else native.as_floats(bias)
    if x.is_cpu:
        kernels._call("ggml_matmul", *inputs, transpose, bias, out)
    else:
        kernels._call("ggml_linear", *inputs, bias, out)
    return out


def _for_kernel(qdata: Tensor) -> Tensor:
    return qdata.contiguous() if qdata.is_cpu else cublas.aligned(qdata)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, qdata, bias, ctx.format, ctx.transpose, ctx.round_input = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(qdata)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, _, for_bias, *_ = ctx.needs_input_grad
    settings = ctx.format, not ctx.transpose, ctx.round_input
    grad_x = _matmul_op(grad, *ctx.saved_tensors, None, *settings) if for_x else None
    grad_bias = bias_gradient(grad, ctx.bias_dtype) if for_bias else None
    return grad_x, None, grad_bias, None, None, None


def _dequantize_reference(qdata: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    out = qdata.new_empty(dense_shape(qdata, format), dtype=dtype)
    blocks, values = qdata.reshape(-1, format.nbytes), out.view(-1, format.block)
    for start in range(0, len(blocks), step := _VALUES_AT_ONCE // format.block):
        values[start : start + step] = decode(blocks[start : start + step], format)
    return out


def _dequantize(qdata: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    format = stored_format(name)
    check_dtype("dequantize", "dtype", dtype)
    kernels = library_for(qdata, format)
    if kernels is None:
        return _dequantize_reference(qdata, format, dtype)
    out = native.new_output(dense_shape(qdata, format), dtype, qdata.device)
    kernels._call("ggml_dequantize", _for_kernel(qdata), format.ggml_id, out.numel(), out, dtype)
    return out


_matmul_op = Op(
    "ggml_matmul(Tensor x, Tensor qdata, Tensor? bias, str format, bool transpose, bool round_input=False) "
    "-> Tensor",
    matmul,
    _matmul_fake,
    save=_save,
    backward=_gradients,
    transformable=matmul_reference,
)
_dequantize_op = Op(
    "ggml_dequantize(Tensor qdata, str format, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda qdata, name, dtype: qdata.new_empty(dense_shape(qdata, stored_format(name)), dtype=dtype),
)
