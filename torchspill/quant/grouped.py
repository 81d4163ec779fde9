"""The op that multiplies runs of rows, each by its own expert in a stack of packed blocks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspill.errors import OperandError
from torchspill.ops import native
from torchspill.ops.kernels import Argument
from torchspill.ops.operands import check_device, check_dtype
from torchspill.ops.registry import Op
from torchspill.quant import kernels
from torchspill.quant.formats import stored_format

_OP = "A grouped product with a QTensor"


def rows_by_expert(offs: Tensor, rows: int) -> dict[int, slice]:
    """For the experts that have any."""
    bounds = [0, *offs.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > rows:
        raise OperandError(
            f"{_OP}: offs must say where each expert's rows end, rising from 0 to at most {rows}, "
            f"not {bounds[1:]}."
        )
    return {
        expert: slice(start, stop)
        for expert, (start, stop) in enumerate(itertools.pairwise(bounds))
        if start < stop
    }


def check_operands(x: Tensor, shape: tuple[int, ...], width: int, offs: Tensor) -> None:
    check_dtype(_OP, "offs", offs.dtype, (torch.int32,))
    check_device(_OP, "offs", offs, x)
    if x.dim() != 2 or x.shape[1] != width or offs.shape != shape[:1]:
        raise OperandError(
            f"{_OP}: for a stack of shape {list(shape)}, the input must have shape [rows, {width}] and offs "
            f"[{shape[0]}], not {list(x.shape)} and {list(offs.shape)}."
        )


def _checked(x: Tensor, qdata: Tensor, offs: Tensor, name: str, transpose: bool) -> tuple[int, int]:
    """The result's shape."""
    shape = kernels.dense_shape(qdata, stored_format(name))
    check_dtype(_OP, "the input", x.dtype)
    check_device(_OP, "the stack", qdata, x)
    if len(shape) != 3:
        raise OperandError(f"{_OP}: the stack must have three dimensions, not shape {list(shape)}.")
    check_operands(x, shape, shape[2 - transpose], offs)
    return x.shape[0], shape[1 + transpose]


def _one_by_one(
    multiply: Callable[..., Tensor], x: Tensor, qdata: Tensor, offs: Tensor, name: str, transpose: bool
) -> Tensor:
    out = x.new_zeros(_checked(x, qdata, offs, name, transpose))
    for expert, rows in rows_by_expert(offs, len(x)).items():
        out[rows] = multiply(x[rows], qdata[expert], None, name, not transpose)
    return out


def _run(x: Tensor, qdata: Tensor, offs: Tensor, name: str, transpose: bool) -> Tensor:
    format = stored_format(name)
    library = kernels.library_for(x, format) if x.is_cpu else None
    if library is None:
        return _one_by_one(kernels.matmul, x, qdata, offs, name, transpose)
    out = native.new_output(_checked(x, qdata, offs, name, transpose), x.dtype)
    routed = rows_by_expert(offs, len(x))
    if not qdata.is_contiguous():  # A copy of the whole would read the experts that have no rows.
        qdata, offs = qdata[list(routed)], offs[list(routed)]
    inputs: tuple[Argument, ...] = x.contiguous(), x.dtype, offs.contiguous(), qdata.contiguous()
    shape = kernels.dense_shape(qdata, format)
    library._call("ggml_grouped_matmul", *inputs, format.ggml_id, *shape, transpose, out)
    if (end := max((rows.stop for rows in routed.values()), default=0)) < len(x):
        out[end:] = 0
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, qdata, offs, ctx.format, ctx.transpose = inputs
    ctx.save_for_backward(qdata, offs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grouped_matmul(grad, *ctx.saved_tensors, ctx.format, not ctx.transpose), None, None, None, None


#: A linear layer for each expert or, with ``transpose``, its input gradient. Rows past the last end are 0.
grouped_matmul = Op(
    "ggml_grouped_matmul(Tensor x, Tensor qdata, Tensor offs, str format, bool transpose) -> Tensor",
    _run,
    lambda x, *rest: x.new_empty(_checked(x, *rest)),
    save=_save,
    backward=_gradients,
    transformable=lambda *operands: _one_by_one(kernels.matmul_reference, *operands),
)
