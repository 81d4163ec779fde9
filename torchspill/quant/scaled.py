"""A matrix of int8 or int4 codes with float scales: the weight of the weight-only and LLM.int8 layers."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import ops
from torchspill.errors import OperandTypeError, OptionError
from torchspill.ops.quantized.codes import Codes, group_count, split_nibbles
from torchspill.ops.quantized.weight_only import multiply_untransposed
from torchspill.quant.packed import PackedTensor
from torchspill.quant.pieces import Index, check_quantizable, finite_floats, pieces

ALGORITHMS = {"int8": "weight_only_int8", "int4": "weight_only_int4", "llm.int8": "llm.int8"}
_VALUES_AT_ONCE = 1 << 20


class ScaledTensor(PackedTensor):
    """A frozen [N, K] weight, held as ``ops.weight_quantize`` gives it. ``quantize_model`` makes these.

    Args:
        qdata: The codes. int4 is packed.
        scale: Their scales.
        kind: "int8", "int4" or "llm.int8".
        group_size: -1, 64 or 128.
        dtype: What the tensor stands in for.
        transposed: Whether this is the [K, N] transpose.
    """

    __module__ = "torchspill.quant"  # Saved files name this path, and call the constructor.
    _PARTS, _SETTINGS, _ROW_DIMS = ("qdata", "scale"), ("kind", "group_size"), (0, -1)
    scale: Tensor
    kind: str
    group_size: int

    def __new__(
        cls,
        qdata: Tensor,
        scale: Tensor,
        kind: str,
        group_size: int = -1,
        dtype: torch.dtype = torch.float32,
        transposed: bool = False,
    ) -> Self:
        if not isinstance(qdata, Tensor) or not isinstance(scale, Tensor):
            raise OperandTypeError("ScaledTensor takes codes and scales, from ops.weight_quantize.")
        if kind not in tuple(ALGORITHMS) or (kind == "llm.int8" and group_size != -1):
            raise OptionError(f"ScaledTensor: no kind {kind!r} has group_size={group_size!r}.")
        codes = Codes.checked("ScaledTensor", qdata, scale, kind == "int4", group_size)
        self = cls._wrapper(codes.shape, dtype, qdata, transposed)
        self.scale, self.kind, self.group_size = scale, kind, group_size
        return self

    @property
    def format(self) -> str:
        return self.kind

    @property
    def _rows_in_a_byte(self) -> int:
        return 2 if self.kind == "int4" and 2 * self.qdata.shape[0] == self.scale.shape[-1] else 1

    def _blank(self, rows: int) -> Self:
        qdata = self.qdata.new_zeros((rows // self._rows_in_a_byte, self.qdata.shape[1]))
        scale = self.scale.new_zeros((*self.scale.shape[:-1], rows))
        return self._passed_on(type(self)(qdata, scale, self.kind, self.group_size, self.dtype))

    def _product(self, x: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
        weight_dtype = self.kind.removeprefix("llm.")
        if not transpose:
            out = multiply_untransposed(x, self.qdata, self.scale, weight_dtype, self.group_size)
            return out if bias is None else out + bias.to(out.dtype)
        if self.kind == "llm.int8":
            return ops.llm_int8_linear(x, self.qdata, bias, self.scale)
        return ops.weight_only_linear(x, self.qdata, bias, self.scale, weight_dtype, None, self.group_size)

    def _dequantize(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        dense = ops.weight_dequantize(codes, scale, ALGORITHMS[self.kind], None, self.group_size)
        return dense.t().to(dtype).contiguous()

    def _decode(self, index: Index, dtype: torch.dtype) -> Tensor:
        if not index:
            return self._dequantize(self.qdata, self.scale, dtype)
        (rows,) = index
        return self._dequantize(self.qdata[_stored(rows, self._rows_in_a_byte)], self.scale[..., rows], dtype)

    def _gather(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        flat, shared = indices.reshape(-1), self._rows_in_a_byte
        codes = functional.embedding(flat // shared, self.qdata)
        if shared == 2:
            codes = torch.where(flat[:, None] % 2 == 0, *split_nibbles(codes))
        rows = self._dequantize(codes, self.scale.index_select(-1, flat), dtype)
        return rows.view(*indices.shape, rows.shape[1])

    def _view(self, op: Any, args: tuple[Any, ...]) -> Tensor | None:
        """A run of channels that splits no byte."""
        if op is not torch.ops.aten.slice.Tensor or len(args) != 4 or args[1] % 2:
            return None
        start, stop, _ = slice(*args[2:]).indices(self.scale.shape[-1])
        if start % (shared := self._rows_in_a_byte) or stop % shared:
            return None
        rows = slice(start, stop)
        parts = self.qdata[_stored(rows, shared)], self.scale[..., rows]
        return self._passed_on(type(self)(*parts, self.kind, self.group_size, self.dtype))

    def _encode_like(self, values: Tensor) -> "ScaledTensor":
        return quantize_scaled(values, self.kind, self.group_size, "the tensor")


torch.serialization.add_safe_globals([ScaledTensor])


def _stored(rows: int | slice, shared: int) -> slice:
    assert isinstance(rows, slice)
    return slice(rows.start // shared, rows.stop // shared)


def quantize_scaled(weight: Tensor, kind: str, group_size: int, name: str) -> ScaledTensor:
    """From [N, K]. For int4, N is even. ``name`` is for errors."""
    check_quantizable(weight, name)
    weight, (channels, columns), shared = weight.detach(), weight.shape, 2 if kind == "int4" else 1
    groups = () if group_size == -1 else (group_count(columns, group_size),)
    qdata = weight.new_empty((channels // shared, columns), dtype=torch.int8)
    scale = torch.zeros((*groups, channels), dtype=torch.float32, device=weight.device)
    for (rows,) in () if weight.is_meta else pieces(weight.shape, _VALUES_AT_ONCE, row_step=2):
        values = finite_floats(weight[rows], name).t()
        codes, scale[..., rows] = ops.weight_quantize(
            values, ALGORITHMS[kind], None, group_size, pack=shared == 2
        )
        qdata[_stored(rows, shared)].copy_(codes)
    return ScaledTensor(qdata, scale, kind, group_size, weight.dtype)
