"""``torchspill plan``."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchspill import _libc
from torchspill._host_memory import available_host_bytes
from torchspill._sizes import GIB, MIB, ceil_div, format_size
from torchspill.cli import speeds
from torchspill.errors import OptionError
from torchspill.hf.estimate.outline import Recipe
from torchspill.hf.estimate.step import Step, Traffic, estimate_step
from torchspill.memory.budget import parse_budget
from torchspill.memory.options import Options
from torchspill.memory.policies import Room
from torchspill.memory.tiers.folder import default_folder, is_in_ram
from torchspill.memory.tiers.spill_file import SpillFile

# What the allocator keeps idle, and the working memory of torch's kernels.
_SLACK = 128 * MIB
# CUDA's context and libraries, on the card and on the host. A guess, as are the host's seconds for an op.
_CUDA_BYTES = 512 * MIB
_HOST_SECONDS_IN_PLACE, _HOST_SECONDS_SPILLING = 50e-6, 120e-6
# AdamW reads four tensors and writes three, and clipping goes through the gradient three times.
_PASSES_OF_AN_UPDATE = 10


@dataclass(frozen=True, kw_only=True)
class Machine:
    """``gpu`` is a card's memory. ``budget`` is then its, and ``ram`` the host's. ``link`` is in GB/s."""

    budget: str
    ram: str | None
    gpu: str | None
    link: float
    tflops: float | None
    spill_dir: Path | None


class _Pass(NamedTuple):
    """Seconds of work that overlap."""

    compute: float
    disk: float
    link: float


def plan(recipe: Recipe, machine: Machine) -> bool:
    """Whether the training fits this machine."""
    _check(recipe, machine)
    card, on_card = (parse_budget(size or "auto", "cuda")["cuda"] for size in (machine.gpu, machine.budget))
    ram = Options(machine.budget if card is None else machine.ram or "auto", None, "auto", "heap", "device")
    limit = ram.host_room(on_gpu=False).limit()
    step = estimate_step(recipe, limit if card is None else on_card or card)
    imports, running, problems = (
        sum(_libc.resident_bytes()),
        step.trace.running_layer + _SLACK,
        dict[str, bool](),
    )
    trained = format_size(step.trained)
    frozen = f"frozen weights {format_size(step.frozen)}, trained " if step.frozen else ""
    rows = [
        ("model", f"{step.description}, by AdamW, {recipe.tokens:,} tokens a step"),
        (
            "state",
            f"{frozen}weights {trained}, gradients {trained}, optimizer {format_size(2 * step.trained)}",
        ),
        ("activations", format_size(step.trace.saved)),
        ("least budget", format_size(least := step.least_budget(on_gpu=card is not None))),
    ]
    if card is None:
        on_card, overhead = 0, imports + running
    else:
        running, overhead = running + _CUDA_BYTES, imports + _CUDA_BYTES
        on_card = min(on_card or max(Room("cuda", card, None, running).limit(), 0), step.state)
        rows.append(
            ("GPU", f"{format_size(on_card + running)}, of which {format_size(running)} is beyond the budget")
        )
        problems["The GPU is too small. Lower the budget or the tokens, or add --chunked-loss."] = (
            max(on_card, least) + running > card
        )
    memory, spills = min(limit, step.state - on_card) + overhead, step.state > limit + on_card
    folder = machine.spill_dir or default_folder()
    file, disk = SpillFile(folder), (step.changing + step.frozen_made) * spills
    free_memory, free_disk = available_host_bytes() + imports, shutil.disk_usage(folder).free
    rows += [
        ("memory", f"{format_size(memory)}, of which {format_size(overhead)} is beyond the budget"),
        ("disk", f"{format_size(disk)} in {folder}" if disk else "none: the budget holds everything"),
    ]
    if free_disk > 64 * MIB:
        rows += _times(step, recipe.tokens, machine, (on_card, limit), (file, min(GIB, free_disk // 4)))
    if step.rough_because:
        rows.append(
            ("rough", f"the model does not run without values, so this is by its sizes: {step.rough_because}")
        )
    problems |= {
        "The budget is below the least that works. Raise it.": (limit if card is None else on_card)
        < min(least, step.state),
        f"Only {format_size(free_memory)} of memory is free. Lower the budget or the tokens.": memory
        > free_memory,
        f"Only {format_size(free_disk)} of disk is free. Choose another with --spill-dir.": disk > free_disk,
        "The spill folder is in RAM. Choose another with --spill-dir.": bool(disk) and is_in_ram(folder),
    }
    rows += [("PROBLEM", problem) for problem, applies in problems.items() if applies]
    print("\n".join(f"{name:<14}{text}" for name, text in rows))
    return not any(problems.values())


def _check(recipe: Recipe, machine: Machine) -> None:
    numbers = recipe.tokens, recipe.batch, recipe.lora, machine.tflops, machine.link
    if not all(number is None or 1e-9 < number < 1e9 for number in numbers):
        raise OptionError(
            "--tokens, --batch, --lora, --tflops and --link must be positive numbers, from 1e-9 to 1e9."
        )
    if machine.gpu is None and machine.ram is not None:
        raise OptionError("--ram is the host's budget beside --gpu. Without a GPU, give it as --budget.")
    if machine.gpu is not None and (
        machine.tflops is None or parse_budget(machine.gpu, "cuda")["cuda"] is None
    ):
        raise OptionError("--gpu takes the card's memory, such as 24GiB, and needs its speed as --tflops.")


def _times(
    step: Step, tokens: int, machine: Machine, limits: tuple[int, int], disk: tuple[SpillFile, int]
) -> list[tuple[str, str]]:
    rows, on_disk, on_link = [], step.traffic(sum(limits)), step.traffic(limits[0], from_files=False)
    compute, moving, crossing = _compute_seconds(step, machine, on_disk, on_link), [0.0, 0.0], [0.0, 0.0]
    growing = [0.0, 0.0]  # The seconds to move the activations, which more tokens do not hide.
    if machine.gpu is not None and any(each.read for each in on_link):
        growing = [step.trace.saved / (machine.link * 1e9)] * 2
        rows.append(("link", "up {}, down {} a step".format(*_totals(on_link))))
        crossing = [max(each) / (machine.link * 1e9) for each in on_link]  # Both ways at once.
    if any(each.read for each in on_disk):
        rows.append(("traffic", "read {}, written {} a step".format(*_totals(on_disk))))
        speed, share = speeds.disk_beside_compute(*disk)
        moving = [each.read / speed.reads + each.written / speed.writes for each in on_disk]
        growing = list(map(max, growing, (step.trace.saved / speed.writes, step.trace.saved / speed.reads)))
        if machine.tflops is None:
            compute = [seconds + share * lost for seconds, lost in zip(compute, moving, strict=True)]
    passes = list(map(_Pass, compute, moving, crossing))
    whole, sums = sum(map(max, passes)), _Pass(*map(sum, zip(*passes, strict=True)))
    beside = "".join(
        f", {_figure(s)} s on the {name}" for name, s in zip(_Pass._fields[1:], sums[1:], strict=True) if s
    )
    rows.append(
        ("time", f"{_figure(whole)} s a step, modelled: {_figure(sums.compute)} s of compute{beside}")
    )
    if beside:
        slowest, slowed = "disk" if sums.disk >= sums.link else "link", whole / sums.compute
        remedy = _remedy(tokens, passes, growing)
        behind = f"will not keep up: a step takes {_figure(slowed)} times its compute. {remedy}"
        rows.append(("verdict", f"this {slowest} {'will keep up' if slowed < 1.05 else behind}"))
    return rows


def _remedy(tokens: int, passes: list[_Pass], growing: list[float]) -> str:
    pairs = list(zip(passes, growing, strict=True))
    if any(seconds >= each.compute for each, seconds in pairs):
        return "More tokens would not help: try --checkpointing, or a larger budget"
    factor = max((max(each) - seconds) / (each.compute - seconds) for each, seconds in pairs)
    return f"Try {ceil_div(int(tokens * factor), 64) * 64:,} tokens"


def _compute_seconds(
    step: Step, machine: Machine, on_disk: tuple[Traffic, Traffic], on_link: tuple[Traffic, Traffic]
) -> list[float]:
    """Of the forward pass, with the last update, and of the backward pass."""
    passes = step.trace.forward, step.trace.backward
    if machine.tflops is not None:
        an_op = (
            0
            if machine.gpu is None
            else _HOST_SECONDS_SPILLING
            if on_link[0].read
            else _HOST_SECONDS_IN_PLACE
        )
        return [max(work.flops.total() / (machine.tflops * 1e12), work.ops * an_op, 1e-9) for work in passes]
    rates = {kind: speeds.flops_a_second(*kind, step.dtype) for kind in {*passes[0].flops, *passes[1].flops}}
    # Activations and gradients are copied into blocks or out of them, and narrow weights are widened.
    copied = 2 * (step.trace.saved + step.frozen_used - step.frozen_read) if on_disk[0].read else 0
    others = copied + _PASSES_OF_AN_UPDATE * step.trained, copied + (2 * step.trained if copied else 0)
    bandwidth = speeds.bytes_a_second()
    return [
        sum(flops / rates[kind] for kind, flops in work.flops.items())
        + (work.nbytes + more) / bandwidth
        + work.ops * _HOST_SECONDS_IN_PLACE
        for work, more in zip(passes, others, strict=True)
    ]


def _totals(passes: tuple[Traffic, Traffic]) -> list[str]:
    return [format_size(sum(each)) for each in zip(*passes, strict=True)]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
