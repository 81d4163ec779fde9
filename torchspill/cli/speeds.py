"""Measures how fast this CPU does the kinds of work in a step, and what the disk's work takes from it."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import functional

from torchspill._sizes import MIB
from torchspill.memory.tiers.speed import Speed, measure_speed
from torchspill.memory.tiers.spill_file import SpillFile
from torchspill.quant import QTensor
from torchspill.quant.formats import FORMATS
from torchspill.quant.scaled import quantize_scaled

SECONDS_OF_A_MEASUREMENT = 0.5
_WIDTH = 2048
_BEYOND_THE_CACHES = 64 * MIB


def _seconds_of(work: Callable[[], object]) -> float:
    work()
    times, deadline = list[float](), time.perf_counter() + SECONDS_OF_A_MEASUREMENT
    while (start := time.perf_counter()) < deadline or not times:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def flops_a_second(format: str | None, rows: int, dtype: torch.dtype) -> float:
    """Of a frozen linear layer, forward and backward."""
    weight = _weight(format, dtype)
    x = torch.ones(rows, _WIDTH, dtype=dtype, requires_grad=True)
    return (
        4
        * rows
        * weight.numel()
        / _seconds_of(lambda: torch.autograd.grad(functional.linear(x, weight), x, x.detach()))
    )


def _weight(format: str | None, dtype: torch.dtype) -> Tensor:
    if format in FORMATS:
        return QTensor(torch.zeros(_WIDTH, FORMATS[format].bytes_of(_WIDTH), dtype=torch.uint8), format).to(
            dtype
        )
    dense = torch.ones(_WIDTH, _WIDTH, dtype=dtype)
    return dense if format is None else quantize_scaled(dense, format, 64 if format == "int4" else -1, "ones")


def bytes_a_second() -> float:
    """Read and written by an elementwise op."""
    source, target = torch.ones(2, _BEYOND_THE_CACHES // 4)
    return 2 * source.nbytes / _seconds_of(lambda: torch.mul(source, 2, out=target))


def disk_beside_compute(file: SpillFile, most_bytes: int) -> tuple[Speed, float]:
    """The disk's speed, and the share of compute that it takes: a virtual disk uses the cores."""
    speed, matrix = measure_speed(file, most_bytes, 2 * SECONDS_OF_A_MEASUREMENT), torch.ones(1024, 1024)
    alone, products = _seconds_of(lambda: matrix @ matrix), 0
    with ThreadPoolExecutor(1) as thread:
        start, busy = (
            time.perf_counter(),
            thread.submit(measure_speed, file, speed.nbytes, 2 * SECONDS_OF_A_MEASUREMENT),
        )
        while not (busy.done() and products):
            matrix @ matrix
            products += 1
        lost = time.perf_counter() - start - products * alone
    # It writes the bytes twice, and reads them once.
    return speed, min(max(lost / (busy.result().nbytes * (2 / speed.writes + 1 / speed.reads)), 0), 1)
