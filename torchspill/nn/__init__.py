"""Layers, and quantizing whole models."""

from torchspill.nn.linear import Linear
from torchspill.nn.module import Module
from torchspill.nn.norm import RMSNorm
from torchspill.nn.quantization import QuantizationReport, quantize_model

__all__ = ["Linear", "Module", "QuantizationReport", "RMSNorm", "quantize_model"]
