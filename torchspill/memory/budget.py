"""Reads the ``budget`` argument."""

import numbers
from collections.abc import Mapping
from typing import TypeAlias

from torchspill._sizes import parse_size
from torchspill.errors import BudgetValueError

TIERS = ("cuda", "cpu", "disk")

Size: TypeAlias = int | float | str
Budget: TypeAlias = Size | Mapping[str, Size]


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
