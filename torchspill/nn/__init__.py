"""Layers."""

from torchspill.nn.norm import RMSNorm

__all__ = ["RMSNorm"]
