"""Admits a torch that is newer than those tested, after a quick check of what paging rests on."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from torchspill.errors import TorchspillError

NEWEST_TESTED = (2, 15)
_IS_THE_CHECK = "TORCHSPILL_CHECKING_TORCH"
_MOST_SECONDS = 300
# It spills, defers an update, clips, saves and closes.
_CHECK = """
import io, torch, torchspill
def train(budget):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(99, 64), *(torch.nn.Linear(64, 64) for _ in range(8)))
    manager = budget and torchspill.manage(model, budget, tune_allocator=False)
    optimizer, file = torch.optim.AdamW(model.parameters()), io.BytesIO()
    for _ in range(3):
        model(torch.arange(32)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), file)
    if manager:
        manager.close()
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return torch.cat([each.flatten() for each in (*saved.values(), *model.parameters())])
torch.set_num_threads(1)
plain = train(None)
if not all(torch.equal(train(budget), plain) for budget in ("64KiB", "64MiB")):
    raise SystemExit("paged training gave other bits than plain training")
"""


def _is_untested() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED


def _advice() -> str:
    major, minor = NEWEST_TESTED
    return f'Upgrade torchspill, or install "torch<{major}.{minor + 1}".'


@contextlib.contextmanager
def blaming_a_newer_torch() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not _is_untested():
            raise
        raise ImportError(
            f"torch {torch.__version__} lacks what torchspill needs: {error}. {_advice()}"
        ) from error


@functools.cache
def check_a_newer_torch() -> None:
    """In a process of its own, which no mode of the caller's reaches, and which may crash."""
    if not _is_untested() or _IS_THE_CHECK in os.environ:
        return
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHSPILL_RUN")}
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    environment |= {_IS_THE_CHECK: "1", "PYTHONPATH": paths}
    command = [sys.executable, "-c", _CHECK]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_MOST_SECONDS)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1]
        raise TorchspillError(
            f"torchspill failed its check on torch {torch.__version__}: {cause}. {_advice()}"
        )
    warnings.warn(
        f"torch {torch.__version__} is newer than torchspill was tested with. It passed a quick check on "
        f"the CPU. If anything fails: {_advice()}",
        stacklevel=3,
    )
