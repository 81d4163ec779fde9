"""Checks a manager's options, and works out what they mean for each tier."""

import inspect
import warnings
from collections.abc import Mapping

import torch

from torchspill import _gpu, _libc
from torchspill._host_memory import available_host_bytes
from torchspill._ranks import ranks_on_this_host
from torchspill.errors import OptionError
from torchspill.memory.budget import Budget, doubt_about, parse_budget
from torchspill.memory.policies import Room, policy_named


class Options:
    """``gpu`` is the one that was asked for. A manager with none takes the first that its model moves to."""

    def __init__(
        self,
        budget: Budget,
        device: torch.device | str | int | None,
        placement: str,
        eviction: str,
        update_on: str,
    ) -> None:
        self._budget = budget
        self.policy = policy_named(placement)
        if eviction not in ("heap", "queue"):
            raise OptionError(f'eviction must be "heap" or "queue", not {eviction!r}.')
        self.eviction = eviction
        if update_on not in ("device", "cpu"):
            raise OptionError(f'update_on must be "device" or "cpu", not {update_on!r}.')
        self.updates_on_the_cpu = update_on == "cpu"
        budgets = parse_budget(budget, "cuda")
        self.gpu_budget, self.disk_budget = budgets["cuda"], budgets["disk"]
        self.gpu = _gpu_named(device, placement)
        # Not an error, since a tiny budget is a way to learn BudgetError.least_budget.
        if doubt := doubt_about(budget):
            _warn_caller(doubt)
        if not _gpu.is_available():
            if isinstance(budget, Mapping) and self.gpu_budget is not None:
                _warn_caller('budget["cuda"] has no effect: there is no GPU.')
            self.gpu_budget = None

    def host_room(self, *, on_gpu: bool) -> Room:
        """A budget that names no tier is for the one that computes."""
        budget = parse_budget(self._budget, "cuda" if on_gpu else "cpu")["cpu"]
        resident = sum(_libc.resident_bytes())
        return Room("cpu", available_host_bytes() // ranks_on_this_host() + resident, budget, resident)


def _warn_caller(message: str) -> None:
    """At the program's own line. Python's memory of what a line has said would silence a second manager."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("torchspill."):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, module)


def _gpu_named(device: torch.device | str | int | None, placement: str) -> torch.device | None:
    if device is None:
        return _gpu.choose(None, 'placement="cuda"') if placement == "cuda" else None
    try:
        named = _gpu.device_at(device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"Cannot read device={device!r}: {error}") from error
    if _gpu.is_gpu(named):
        return _gpu.choose(named.index, f"device={device!r}")
    if named.type != "cpu":
        raise OptionError(f'torchspill computes on "cpu" or "cuda", not on device={device!r}.')
    if placement == "cuda":
        raise OptionError(f'placement="cuda" needs a GPU, not device={device!r}. Leave one of them out.')
    return None
