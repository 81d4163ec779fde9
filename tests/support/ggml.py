"""GGML's formats by the gguf package, and by NumPy for the two that it lacks."""

import gguf
import numpy as np
import torch

from torchspill.quant import QTensor
from torchspill.quant.formats import FORMATS

SIMPLE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
BLOCKS = [*SIMPLE, "Q8_1", *K_QUANTS, "Q8_K"]
LAYOUTS = {
    "Q8_1": np.dtype([("d", "<f2"), ("s", "<f2"), ("codes", "i1", 32)]),
    "Q8_K": np.dtype([("d", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]),
}


def decoded(tensor):
    data = (
        np.array(tensor.qdata.tolist(), np.uint8).reshape(tensor.qdata.shape)
        if type(tensor.qdata) is not torch.Tensor
        else tensor.qdata.contiguous().numpy()
    )
    if not data.size:
        return torch.zeros(tensor.shape)
    if tensor.ggml_dtype in LAYOUTS:
        blocks = data.view(LAYOUTS[tensor.ggml_dtype])
        values = blocks["d"].astype(np.float32)[..., None] * blocks["codes"]
    else:
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.ggml_dtype])
    return torch.tensor(values).reshape(tensor.shape)


def random_blocks(name, rows, blocks):
    """Any bytes at all, but for finite scales."""
    fields = []
    for field, nbytes in FORMATS[name].fields.items():
        data = torch.randint(256, (rows, blocks, nbytes), dtype=torch.uint8)
        if field in ("d", "m", "dmin", "value"):
            dtype = FORMATS[name].dtype or (torch.float16 if nbytes == 2 else torch.float32)
            data = (torch.randn(rows * blocks + 1) / 2000).to(dtype)[1:].view(torch.uint8).view(data.shape)
        fields.append(data)
    return QTensor(torch.cat(fields, dim=2).flatten(1), name)


def write_with_gguf(path, architecture, tensors, add_metadata=lambda writer: None):
    """``tensors`` has a float array and a type's name for each name."""
    writer = gguf.GGUFWriter(path, architecture)
    add_metadata(writer)
    for name, (values, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(
            name, values if values.dtype == np.uint8 else gguf.quantize(values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
