"""Layers, and quantizing whole models."""

from torchspill.nn.cross_entropy import chunked_cross_entropy
from torchspill.nn.linear import Linear
from torchspill.nn.module import Module
from torchspill.nn.norm import RMSNorm
from torchspill.nn.quantization import QuantizationReport, quantize_model

__all__ = ["Linear", "Module", "QuantizationReport", "RMSNorm", "chunked_cross_entropy", "quantize_model"]
