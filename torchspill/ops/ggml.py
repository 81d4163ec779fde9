"""Builds the kernels for GGML's formats. Their ops are in quant/kernels.py, beside the formats."""

from torchspill.ops.native import KernelBuilder


class GGMLBuilder(KernelBuilder):
    NAME = "ggml"
    SOURCES = ("cpu/ggml.cpp",)
