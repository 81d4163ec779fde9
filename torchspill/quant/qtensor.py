"""A tensor in one of GGML's formats."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchspill import _torch as private
from torchspill.errors import OperandError, OperandTypeError
from torchspill.quant import kernels, stacks
from torchspill.quant.blocks import are_finite
from torchspill.quant.encoders import encode
from torchspill.quant.formats import Format, format_named, stored_format
from torchspill.quant.grouped import grouped_matmul
from torchspill.quant.packed import PackedTensor
from torchspill.quant.pieces import Index, check_quantizable, finite_floats, pieces

# Few enough for an encoder's temporaries to stay in the cache.
_VALUES_AT_ONCE = 1 << 18


class QTensor(PackedTensor):
    """A frozen tensor that is stored as GGML's blocks, along its last dimension.

    Args:
        qdata: The blocks, uint8, of shape [..., bytes of a row].
        ggml_dtype: GGML's name for the format, such as "Q4_K".
        dtype: What the tensor stands in for, and so what an embedding gives.
        transposed: Whether the last two dimensions are swapped from those that the blocks hold.
    """

    __module__ = "torchspill.quant"  # Saved files name this path, and call the constructor.
    _PARTS, _SETTINGS, _ROW_DIMS = ("qdata",), ("ggml_dtype",), (0,)
    ggml_dtype: str

    def __new__(
        cls, qdata: Tensor, ggml_dtype: str, dtype: torch.dtype = torch.float32, transposed: bool = False
    ) -> Self:
        if not isinstance(qdata, Tensor) or not isinstance(ggml_dtype, str):
            raise OperandTypeError(
                "QTensor takes packed blocks and a format's name. To make one, use quantize()."
            )
        format = stored_format(ggml_dtype)
        self = cls._wrapper(kernels.dense_shape(qdata, format), dtype, qdata, transposed)
        self.ggml_dtype = format.name
        if qdata.dim() == 3 and not torch.compiler.is_compiling():  # PEFT parametrizes it in each pass.
            private.keep_parametrized_in_place(QTensor)
        return self

    @property
    def format(self) -> str:
        return self.ggml_dtype

    def _blank(self, rows: int) -> Self:
        return self._map(lambda qdata: qdata.new_zeros((rows, *qdata.shape[1:])))

    def _product(self, x: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
        return kernels.multiply(x, self.qdata, bias, stored_format(self.ggml_dtype), transpose)

    def _grouped_product(self, x: Tensor, offs: Tensor) -> Tensor:
        rounds = kernels.rounds_input(stored_format(self.ggml_dtype))
        return grouped_matmul(x, self.qdata, offs, self.ggml_dtype, not self._transposed, rounds)  # type: ignore[no-any-return]

    def _decode(self, index: Index, dtype: torch.dtype) -> Tensor:
        return kernels.dequantize(self.qdata[index], stored_format(self.ggml_dtype), dtype)

    def _gather(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return kernels.dequantize(
            functional.embedding(indices, self.qdata), stored_format(self.ggml_dtype), dtype
        )

    def _encode_like(self, values: Tensor) -> "QTensor":
        return quantize(values, self.ggml_dtype)

    def _view(self, op: Any, args: tuple[Any, ...]) -> Tensor | None:
        """Whole rows."""
        if args[1] % self.dim() == self.dim() - 1:
            return None
        return self._map(lambda qdata: op(qdata, *args[1:]))

    @classmethod
    @private.never_compiled_unless_inlined
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear:  # The commonest call, which takes no stack.
            with private.without_subclass_functions():
                result = stacks.run_function(func, args, kwargs or {})
            if result is not NotImplemented:
                return result
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    @private.never_compiled_unless_inlined
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = stacks.run_op(func, args, kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs) if result is NotImplemented else result


torch.serialization.add_safe_globals([QTensor])


def quantize(tensor: Tensor, name: str) -> QTensor:
    """``tensor`` in the GGML format ``name``, such as "q4_0", "Q4_K" or "q4k".

    A paged tensor gives paged blocks.
    """
    return quantize_named(tensor, format_named(name), "the tensor")


def quantize_named(tensor: Tensor, format: Format, name: str) -> QTensor:
    """``name`` is for errors."""
    check_quantizable(tensor, name)
    *leading, width = tensor.shape
    if width % format.block:
        raise OperandError(
            f"Cannot quantize {name}, of shape {list(tensor.shape)}, to {format.name}: its last "
            f"dimension must be a multiple of the block size, {format.block}."
        )
    like = tensor.qdata if isinstance(tensor, PackedTensor) else tensor.detach()
    qdata = like.new_empty((*leading, format.bytes_of(width)), dtype=torch.uint8)
    for index in () if tensor.is_meta else pieces(tensor.shape, _VALUES_AT_ONCE):
        values = finite_floats(tensor.detach()[index], name)
        blocks = encode(values.view(-1, format.block), format)
        if not are_finite(blocks, format):
            raise OperandError(
                f"Cannot quantize {name} to {format.name}: a magnitude of {values.abs().max():.3g} is "
                "too large for the format's float16. Scale it down, or use Q8_K or BF16."
            )
        qdata[index].copy_(blocks.view(*values.shape[:-1], -1))
    return QTensor(qdata, format.name, tensor.dtype)
