"""Reads the ``budget`` argument, and finds how much memory the machine has to give."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import psutil

from torchspill._sizes import parse_size
from torchspill.errors import BudgetValueError

TIERS = ("cuda", "cpu", "disk")

Size: TypeAlias = int | float | str
Budget: TypeAlias = Size | Mapping[str, Size]

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# (folder under the root, limit, usage, the entry of memory.stat for cache that can be dropped)
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def parse_budget(budget: Budget, compute_tier: str) -> dict[str, int | None]:
    """Bytes for each tier. None stands for "auto"."""
    by_tier = budget if isinstance(budget, Mapping) else {compute_tier: budget}
    for tier in by_tier:
        if tier not in TIERS:
            raise BudgetValueError(f"The budget names the tier {tier!r}. The tiers are {', '.join(TIERS)}.")
    return {tier: _parse(by_tier.get(tier, "auto"), least=0 if tier == "disk" else 1) for tier in TIERS}


def _parse(size: object, least: int) -> int | None:
    nbytes = None
    if isinstance(size, str):
        if size.strip().lower() == "auto":
            return None
        nbytes = parse_size(size)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        nbytes = int(float(size)) if float(size).is_integer() else None
    if nbytes is None or nbytes < least:
        raise BudgetValueError(
            f"Cannot read the budget {size!r}. Give a positive whole number of bytes, a size such as "
            '"512MiB" or "1.5 GB", "auto", or a dict of these by tier.'
        )
    return nbytes


def available_host_bytes() -> int:
    """What the machine has free, or the container, if that is less."""
    try:
        memberships = Path("/proc/self/cgroup").read_text()
    except OSError:
        memberships = ""
    return min([psutil.virtual_memory().available, *cgroup_headrooms(memberships, _CGROUP_ROOT)])


def cgroup_headrooms(memberships: str, root: Path) -> list[int]:
    """What each memory limit on this process leaves free. Limits on enclosing groups bind too."""
    headrooms = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        subfolder, limit_file, usage_file, cache_key = _CGROUP_V1 if controllers else _CGROUP_V2
        relative = Path(group.lstrip("/"))
        for folder in (root / subfolder / path for path in (relative, *relative.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group in this namespace, or a limit of "max".
                continue
            headrooms.append(max(limit - usage + int(stat.get(cache_key, 0)), 0))
    return headrooms
