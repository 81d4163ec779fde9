"""Runs each side of a comparison in a process of its own.

The sides take steps in turn, so that a machine whose speed drifts slows them all alike.
"""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

LARGE = {"layers": 32, "hidden": 2048, "intermediate": 5632, "heads": 16, "vocabulary": 32000}


@dataclass(frozen=True)
class Side:
    """The defaults are the reference run's."""

    name: str
    engine: str = "paged"  # Or "plain", or "deepspeed"; or, with ``weights``, "mapped" or "soup".
    weights: str | None = None  # A frozen base for LoRA. The shape below is then not used.
    adapted: str | tuple[str, ...] = "all-linear"
    layers: int = 16
    hidden: int = 1536
    intermediate: int = 4096
    heads: int = 12
    vocabulary: int = 8192
    batch: int = 2
    length: int = 512
    fixed_batch: bool = False
    learning_rate: float = 1e-4
    adamw: str = "fused"
    checkpointing: bool = False
    activations: str | None = None  # For quant.activations.
    threads: int = 2
    ranks: int = 1  # More than one shards the model by FSDP2, and divides the batch.
    budget: str = "512MiB"
    eviction: str = "heap"
    checksums: bool = False
    spill_dir: str | None = None
    resume_from: str | None = None
    save_to: str | None = None
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)

    def but(self, name, **changes):
        return dataclasses.replace(self, name=name, **changes)


@dataclass
class Result:
    side: Side
    warm_up: int
    steps: list[dict] = field(default_factory=list)
    at_the_end: dict = field(default_factory=dict)

    def mean(self, name):
        return statistics.mean(step.get(name, 0) for step in self.steps[self.warm_up :])

    @property
    def seconds(self):
        return self.mean("seconds")

    @property
    def losses(self):
        return [step["loss"] for step in self.steps]

    @property
    def rss_mib(self):
        return self.at_the_end["rss_mib"]


def take_turns(sides, steps, warm_up=2, around_step=lambda result: contextlib.nullcontext()):
    results = [Result(side, warm_up) for side in sides]
    with contextlib.ExitStack() as stack:
        groups = []
        for side in sides:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
            groups.append([stack.enter_context(_started(side, rank, store)) for rank in range(side.ranks)])
        for side, ranks in zip(sides, groups, strict=True):
            _answer(side, ranks)
        for number in range(warm_up + steps):
            for result, ranks in zip(results, groups, strict=True):
                with around_step(result):
                    for process in ranks:
                        process.stdin.write("\n")
                    step = _answer(result.side, ranks)
                result.steps.append(step)
                progress = f"step {number}: loss {step['loss']:.6f}, {step['seconds']:.1f} s"
                print(f"{result.side.name}, {progress}", file=sys.stderr)
        for result, ranks in zip(results, groups, strict=True):
            for process in ranks:
                process.stdin.close()
            result.at_the_end = _answer(result.side, ranks)
    return results


@contextlib.contextmanager
def _started(side, rank, store):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [side.python, "-m", "training.side", json.dumps(dataclasses.asdict(side)), str(rank), str(store)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, **side.environment, "PYTHONPATH": paths},
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _answer(side, ranks):
    """Of each figure, the highest among the ranks."""
    lines = [
        rank.stdout.readline() or sys.exit(f"{side.name} failed: see its error above.") for rank in ranks
    ]
    answers = list(map(json.loads, lines))
    return {name: max(answer[name] for answer in answers) for name in answers[0]}
