"""What each tiny parameter costs in a run that spills. It exits with 1 if a target is missed.

Each has 16 elements, and is trained by fused AdamW beside a 16 MiB matrix, in a budget of 32 MiB. The figures
are the training thread's CPU time and the anonymous memory that paging adds, less those of a run with the
matrix alone.
"""

import multiprocessing
import statistics
import sys
import time

import psutil
import torch
from torch import nn
from warm_up import warm_up_mkl

import torchspill

COUNTS = (2_000, 20_000)
TARGET_MS, TARGET_KIB = 1, 5


class Model(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(2048, 2048))
        self.tiny = nn.ParameterList(torch.randn(16) for _ in range(count))

    def forward(self, x):
        hidden = (self.matrix @ x)[:16]
        return sum(((hidden * each).sum() for each in self.tiny), hidden.sum())


def measure(count, is_paged):
    warm_up_mkl()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x, times = Model(count), torch.randn(2048), []
    manager = is_paged and torchspill.manage(model, "32MiB")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(6):
        start = time.thread_time()
        (loss := model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.thread_time() - start)
    assert not manager or manager.stats().bytes_read
    memory = psutil.Process().memory_info()
    in_blocks = manager.stats().used_bytes["cpu"] if manager else 0
    return statistics.median(times[3:]) * 1000, (memory.rss - memory.shared - in_blocks) / 1024, loss.item()


def added_by_paging(count):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, paged = (pool.apply(measure, (count, is_paged)) for is_paged in (False, True))
    if plain[2] != paged[2]:
        sys.exit(f"With {count} parameters, the loss differs from plain PyTorch's.")
    return paged[0] - plain[0], paged[1] - plain[1]


def main():
    alone, met = added_by_paging(0), True
    for count in COUNTS:
        ms, kib = ((many - none) / count for many, none in zip(added_by_paging(count), alone, strict=True))
        missed = "" if ms <= TARGET_MS and kib <= TARGET_KIB else "  MISSED"
        print(f"Among {count:,}: {ms:.2f} ms a step, and {kib:.1f} KiB{missed}", flush=True)
        met &= not missed
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
