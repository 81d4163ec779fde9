"""GGML's formats by the gguf package, and by NumPy for the two that it lacks."""

import gguf
import numpy as np
import torch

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


def write_with_gguf(path, architecture, tensors, add_metadata=lambda writer: None, **options):
    """``tensors`` has a float array and a type's name for each name."""
    writer = gguf.GGUFWriter(path, architecture, **options)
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
