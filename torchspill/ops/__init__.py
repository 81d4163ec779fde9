"""Native ops, built on first use. Each has a PyTorch reference, for where there is no compiler."""

from torchspill.accelerator import get_arch_info
from torchspill.ops.arena import ArenaBuilder
from torchspill.ops.builder import OpBuilder
from torchspill.ops.byte_cast import UtilsBuilder, cast_to_byte_tensor
from torchspill.ops.ggml import GGMLBuilder, GGMLInt8Builder
from torchspill.ops.norm import RMSNormBuilder, rms_norm
from torchspill.ops.quantized.channel_scale import apply_per_channel_scale
from torchspill.ops.quantized.codes import QuantizedLinearBuilder
from torchspill.ops.quantized.llm_int8 import llm_int8_linear
from torchspill.ops.quantized.weight_only import weight_only_linear
from torchspill.ops.quantized.weights import weight_dequantize, weight_quantize
from torchspill.ops.retry import RetryBuilder

__all__ = [
    "GGMLBuilder",
    "OpBuilder",
    "QuantizedLinearBuilder",
    "RMSNormBuilder",
    "UtilsBuilder",
    "apply_per_channel_scale",
    "cast_to_byte_tensor",
    "get_arch_info",
    "llm_int8_linear",
    "rms_norm",
    "weight_dequantize",
    "weight_only_linear",
    "weight_quantize",
]

_OP_BUILDERS: tuple[type[OpBuilder], ...] = (
    UtilsBuilder,
    RMSNormBuilder,
    QuantizedLinearBuilder,
    GGMLBuilder,
)
_BUILDERS: tuple[type[OpBuilder], ...] = (ArenaBuilder, RetryBuilder, *_OP_BUILDERS, GGMLInt8Builder)
_get_arch_info = get_arch_info  # PaddlePaddle's spelling.


def __getattr__(name: str) -> dict[str, bool]:
    """``__compatible_ops__`` is worked out when it is asked for, so that importing looks for no compiler."""
    if name == "__compatible_ops__":
        return {builder.NAME: builder().is_compatible() for builder in _OP_BUILDERS}
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
