"""GGML's formats, and random blocks of them."""

import torch

from torchspill.quant import QTensor
from torchspill.quant.formats import FORMATS

SIMPLE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
BLOCKS = [*SIMPLE, "Q8_1", *K_QUANTS, "Q8_K"]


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


def random_stack(name, experts, rows, blocks):
    return QTensor(random_blocks(name, experts * rows, blocks).qdata.unflatten(0, (experts, rows)), name)
