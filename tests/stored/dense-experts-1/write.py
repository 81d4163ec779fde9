"""Wrote the files beside it, with the package as of commit 07d53d5. They are never written again."""

from pathlib import Path

import torch

from torchspill import save_checkpoint
from torchspill.nn import quantize_model
from torchspill.quant import save_safetensors

from support.mixtures import Routed

folder = Path(__file__).parent
torch.manual_seed(0)
quantize_model(model := Routed(count=2), "q4_0")
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9)


def step():
    optimizer.zero_grad()
    (loss := model(torch.arange(7))).backward()
    optimizer.step()
    return loss.item()


step()
save_safetensors(folder / "model.safetensors", model.state_dict())
save_checkpoint(folder / "checkpoint", model, optimizer)
(folder / "next-losses.json").write_text(f"{[step() for _ in range(3)]}\n")
