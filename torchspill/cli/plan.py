"""``torchspill plan``."""

import shutil
import time
from pathlib import Path

import torch

from torchspill import _libc
from torchspill._host_memory import available_host_bytes
from torchspill._sizes import GIB, MIB, ceil_div, format_size
from torchspill.errors import OptionError
from torchspill.hf.estimate import estimate_step
from torchspill.memory.options import Options
from torchspill.memory.tiers.folder import default_folder, is_in_ram
from torchspill.memory.tiers.speed import measure_speed
from torchspill.memory.tiers.spill_file import SpillFile

# What the allocator keeps idle, and the working memory of torch's kernels.
_SLACK = 128 * MIB
_SECONDS_OF_A_MEASUREMENT = 1.0


def plan(
    model: str,
    budget: str,
    tokens: int,
    dtype: str | None,
    checkpointing: bool,
    tflops: float | None,
    spill_dir: Path | None,
) -> bool:
    """Whether the training fits this machine."""
    if tokens < 1 or not (tflops is None or 0 < tflops < 1e6):
        raise OptionError("--tokens and --tflops must be positive numbers.")
    options = Options(budget, None, "auto", "heap", "device")
    limit = options.host_room(on_gpu=False).limit()
    step = estimate_step(model, tokens, getattr(torch, dtype) if dtype else None, checkpointing)
    overhead = sum(_libc.resident_bytes()) + step.running_layer + _SLACK
    memory, disk = min(limit, step.state) + overhead, step.state if step.state > limit else 0
    folder = spill_dir or default_folder()
    file = SpillFile(folder)
    free_memory, free_disk = (
        available_host_bytes() + sum(_libc.resident_bytes()),
        shutil.disk_usage(folder).free,
    )
    weights, saved = format_size(step.weights), format_size(step.activations)
    rows = [
        ("model", f"{step.description}, by AdamW, {tokens:,} tokens a step"),
        ("state", f"weights {weights}, gradients {weights}, optimizer {format_size(2 * step.weights)}"),
        ("activations", saved),
        ("least budget", format_size(step.least_budget)),
        ("memory", f"{format_size(memory)}, of which {format_size(overhead)} is beyond the budget"),
        ("disk", f"{format_size(disk)} in {folder}" if disk else "none: the budget holds everything"),
    ]
    if disk and free_disk > 64 * MIB:
        read, written = step.traffic(limit)
        speed = measure_speed(file, min(GIB, free_disk // 4), _SECONDS_OF_A_MEASUREMENT)
        moving = read / speed.reads + written / speed.writes
        computing = step.flops / (tflops * 1e12 if tflops else _flops_a_second())
        rows += [
            ("traffic", f"read {format_size(read)}, written {format_size(written)} a step"),
            ("time", f"{_figure(moving)} s of transfers beside {_figure(computing)} s of compute, a step"),
            ("verdict", _verdict(moving, computing, tokens)),
        ]
    if step.rough_because:
        rows.append(
            ("rough", f"the model does not run without values, so this is by its sizes: {step.rough_because}")
        )
    problems = {
        "The budget is below the least that works. Raise it.": limit < step.least_budget,
        f"Only {format_size(free_memory)} of memory is free. Lower the budget or the tokens.": memory
        > free_memory,
        f"Only {format_size(free_disk)} of disk is free. Choose another with --spill-dir.": disk > free_disk,
        "The spill folder is in RAM. Choose another with --spill-dir.": disk and is_in_ram(folder),
    }
    rows += [("PROBLEM", problem) for problem, applies in problems.items() if applies]
    print("\n".join(f"{name:<14}{text}" for name, text in rows))
    return not any(problems.values())


def _verdict(moving: float, computing: float, tokens: int) -> str:
    # Two thirds of the traffic falls in the forward pass, which is a third of the compute.
    slowed = (max(2 * moving, computing) + max(moving, 2 * computing)) / (3 * computing)
    if slowed < 1.05:
        return "this disk will keep up"
    enough = ceil_div(int(2 * tokens * moving / computing), 64) * 64
    times = _figure(slowed)
    return f"this disk will not keep up: a step takes {times} times its compute. Try {enough:,} tokens"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _flops_a_second() -> float:
    matrix, best = torch.ones(1024, 1024), float("inf")
    deadline = time.perf_counter() + _SECONDS_OF_A_MEASUREMENT / 2
    while (start := time.perf_counter()) < deadline:
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / best
