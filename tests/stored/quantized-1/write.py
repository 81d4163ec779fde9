"""Wrote the files beside it, with the package as of commit 17de96a. They are never written again."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from torchspill.nn import quantize_model
from torchspill.quant import quantize, save_safetensors

GGML = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_k"]
folder = Path(__file__).parent
source = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))


def scaled(kind, **options):
    layer = torch.nn.Linear(256, 2)
    layer.weight.data.copy_(source)
    quantize_model(layer, kind, **options)
    return layer.weight


tensors = {name: quantize(source, name) for name in (*GGML, "f16", "bf16", "f32")}
tensors |= {kind: scaled(kind).detach() for kind in ("int8", "int4", "llm.int8")}
tensors["int8 128"] = scaled("int8", group_size=128).detach()
tensors["int4 -1"] = scaled("int4", group_size=-1).detach()
tensors |= {f"{name} transposed bfloat16": tensors[name].bfloat16().t() for name in ("q4_0", "int4")}
tensors["int8 parameter"] = scaled("int8")
values = {name: tensor.dequantize().contiguous() for name, tensor in tensors.items()}
save_file(values | {"source": source}, folder / "values.safetensors")
tensors["source"] = source
save_safetensors(folder / "packed.safetensors", tensors)
torch.save(tensors, folder / "packed.pt")
