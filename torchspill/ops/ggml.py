"""Builds the kernels for GGML's formats. Their ops are in quant/kernels.py, beside the formats."""

from torchspill.ops.native import KernelBuilder


class GGMLBuilder(KernelBuilder):
    NAME = "ggml"
    SOURCES = ("cpu/ggml.cpp",)


class GGMLInt8Builder(KernelBuilder):
    """The same products, on an input that they round."""

    NAME = "ggml_int8"
    SOURCES = ("cpu/int8/products.cpp",)

    def _is_used(self) -> bool:
        return self.instruction_set != "portable"  # It has no integer dot products.
