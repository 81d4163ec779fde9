"""The op that multiplies runs of rows, each by its own expert in a stack of packed blocks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspill.errors import OperandError
from torchspill.ops import cublas, native
from torchspill.ops.kernels import Argument
from torchspill.ops.operands import check_device, check_dtype
from torchspill.ops.registry import Op
from torchspill.quant import kernels, rounding
from torchspill.quant.formats import stored_format

_OP = "A grouped product with a QTensor"
# On a GPU, with more rows than this for the average expert, tensor cores win back their launches.
_MOST_FUSED_ROWS = 32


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
    multiply: Callable[..., Tensor],
    x: Tensor,
    qdata: Tensor,
    offs: Tensor,
    name: str,
    transpose: bool,
    round_input: bool = False,
) -> Tensor:
    out = x.new_zeros(_checked(x, qdata, offs, name, transpose))
    for expert, rows in rows_by_expert(offs, len(x)).items():
        out[rows] = multiply(x[rows], qdata[expert], None, name, not transpose, round_input)
    return out


def _run(
    x: Tensor, qdata: Tensor, offs: Tensor, name: str, transpose: bool, round_input: bool = False
) -> Tensor:
    format, size = stored_format(name), _checked(x, qdata, offs, name, transpose)
    rounding.note_product()
    library = kernels.integer_library_for(x, format) if round_input else kernels.library_for(x, format)
    if library is None and round_input:
        return _run(rounding.rounded(x), qdata, offs, name, transpose).to(x.dtype)
    routed = rows_by_expert(offs, len(x))
    end = max((rows.stop for rows in routed.values()), default=0)
    if library is None or (not x.is_cpu and end > _MOST_FUSED_ROWS * len(routed)):
        return _one_by_one(kernels.matmul, x, qdata, offs, name, transpose)
    if not (qdata.is_contiguous() and (x.is_cpu or cublas.is_aligned(qdata))):
        # A copy of the whole would read the experts that have no rows.
        qdata, offs = qdata[list(routed)], offs[list(routed)]
    out = native.new_output(size, x.dtype, x.device)
    inputs: tuple[Argument, ...] = x.contiguous(), x.dtype, end, offs.contiguous(), qdata.contiguous()
    library._call(
        "ggml_grouped_matmul", *inputs, format.ggml_id, *kernels.dense_shape(qdata, format), transpose, out
    )
    if end < len(x):
        out[end:] = 0
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, qdata, offs, ctx.format, ctx.transpose, ctx.round_input = inputs
    ctx.save_for_backward(qdata, offs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    settings = ctx.format, not ctx.transpose, ctx.round_input
    return grouped_matmul(grad, *ctx.saved_tensors, *settings), None, None, None, None, None


#: A linear layer for each expert or, with ``transpose``, its input gradient. Rows past the last end are 0.
grouped_matmul = Op(
    "ggml_grouped_matmul(Tensor x, Tensor qdata, Tensor offs, str format, bool transpose, "
    "bool round_input=False) -> Tensor",
    _run,
    lambda x, *rest: x.new_empty(_checked(x, *rest[:4])),
    save=_save,
    backward=_gradients,
    transformable=lambda *operands: _one_by_one(kernels.matmul_reference, *operands),
)
