"""Quantized tensors, and the files that hold them."""

from torchspill.quant.files.gguf_load import load_gguf
from torchspill.quant.files.gguf_save import save_gguf
from torchspill.quant.files.safetensors import load_safetensors, save_safetensors
from torchspill.quant.qtensor import QTensor, quantize
from torchspill.quant.rounding import activations
from torchspill.quant.scaled import ScaledTensor

__all__ = [
    "QTensor",
    "ScaledTensor",
    "activations",
    "load_gguf",
    "load_safetensors",
    "quantize",
    "save_gguf",
    "save_safetensors",
]
