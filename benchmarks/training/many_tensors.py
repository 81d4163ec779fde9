"""Bookkeeping, on a model whose tensors are so small that little else takes time."""

import time

import psutil
import torch
from torch import nn

import torchspill

WIDTH = 32  # So a weight is one page.


class Chain(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(tensors))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = torch.add(hidden, layer(hidden), alpha=0.01)
        return hidden.square().mean()


class Run:
    """With ``paged``, the budget is a quarter of the training state."""

    def __init__(self, tensors, paged, spill_dir=None):
        torch.manual_seed(0)
        self.model = Chain(tensors)
        budget = tensors * WIDTH * WIDTH * 4
        self.manager = torchspill.manage(self.model, budget, spill_dir=spill_dir) if paged else None
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def step(self):
        """Its seconds."""
        start = time.perf_counter()
        self.model(torch.ones(4, WIDTH)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start


def bookkeeping_seconds(counts, steps, spill_dir):
    """For each count of tensors: what paging adds to a step, over the step's ops on paged tensors."""
    runs = [(Run(count, False), Run(count, True, spill_dir)) for count in counts]
    for _ in range(3):
        for plain, paged in runs:
            plain.step(), paged.step()
    ops_before = [paged.manager.stats().compute_steps for _, paged in runs]
    added = [[paged.step() - plain.step() for plain, paged in runs] for _ in range(steps)]
    return [
        sum(seconds) / (paged.manager.stats().compute_steps - before)
        for seconds, (_, paged), before in zip(zip(*added, strict=True), runs, ops_before, strict=True)
    ]


def rss_by_step(tensors, steps, spill_dir):
    """Anonymous, in MiB. The system may take back the libraries' pages, which would hide as much growth."""
    run = Run(tensors, True, spill_dir)
    for _ in range(steps):
        run.step()
        memory = psutil.Process().memory_info()
        yield (memory.rss - memory.shared) / 2**20
