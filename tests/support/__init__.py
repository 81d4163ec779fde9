"""What the tests share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from .inside import evict_all as evict_all
from .inside import is_paged as is_paged
from .inside import paged as paged

THOROUGH = bool(os.environ.get("THOROUGH"))
KIB, MIB = 1 << 10, 1 << 20
ROOT = Path(__file__).resolve().parents[2]

# Has MKL detect the CPU on one thread, or plain torch may not repeat itself: see docs/troubleshooting.md.
# On import, so that pytest's processes and each rank have it before their first op.
WARM_UP = "torch.ones(1).cos()"
exec(WARM_UP)


def ordinary(tensor):
    if tensor.is_sparse:
        return tensor.detach().to_dense()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def assert_same_bits(actual, expected, where=""):
    """Through dicts and lists. NaNs are equal, and the two zeros are not."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        bits = [ordinary(tensor).reshape(-1).view(torch.uint8) for tensor in (actual, expected)]
        assert torch.equal(*bits), where
    else:
        assert actual == expected, where


def assert_paged_within_budget(manager):
    stats = manager.stats()
    assert stats.bytes_read > 0
    assert stats.bytes_written > 0 or "read in place" in manager.report()
    assert stats.peak_bytes["cpu"] <= stats.budget_bytes["cpu"]
    if "cuda" in stats.peak_bytes:
        assert stats.bytes_uploaded > 0 and stats.bytes_downloaded > 0
        assert stats.peak_bytes["cuda"] <= stats.budget_bytes["cuda"]
    assert stats.pinned_bytes == 0


def python(source, *args, **options):
    """Starts a program that can import this package, and is warmed up."""
    prelude = f"import sys, torch; sys.path.insert(0, {str(ROOT / 'tests')!r}); {WARM_UP}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def result_of(process):
    """The JSON on the last line that a program printed."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return json.loads(output.splitlines()[-1])
