"""GGML's formats, and random blocks of them."""

import torch

from torchspill.quant import QTensor
from torchspill.quant.formats import FORMATS

SIMPLE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TABLES = ["IQ4_NL", "IQ4_XS", "MXFP4"]
BLOCKS = [*SIMPLE, "Q8_1", *K_QUANTS, "Q8_K", *TABLES]


def random_blocks(name, rows, blocks, fill=None):
    """Any bytes at all, or only ``fill``, but for finite scales."""
    fields = []
    for field, nbytes in FORMATS[name].fields.items():
        data = torch.randint(256, (rows, blocks, nbytes), dtype=torch.uint8)
        data = data if fill is None else data.fill_(fill)
        if field in ("d", "m", "dmin", "value"):
            dtype = FORMATS[name].dtype or (torch.float16 if nbytes == 2 else torch.float32)
            data = (torch.randn(rows * blocks + 1) / 2000).to(dtype)[1:].view(torch.uint8).view(data.shape)
        if field == "exponent":
            data = data % 12 + 112
        fields.append(data)
    return QTensor(torch.cat(fields, dim=2).flatten(1), name)


def random_stack(name, experts, rows, blocks):
    return QTensor(random_blocks(name, experts * rows, blocks).qdata.unflatten(0, (experts, rows)), name)
