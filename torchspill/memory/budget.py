"""Reads the ``budget`` argument."""

import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

from torchspill._libc import PAGE
from torchspill._sizes import parse_size, split_size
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


def doubt_about(budget: Budget) -> str | None:
    """What to tell of a budget that can be read, but cannot hold a page. Its unit was probably left out."""
    sizes = budget.values() if isinstance(budget, Mapping) else [budget]
    tiny = [size for size in sizes if 0 < (_bytes_in(size) or 0) < PAGE]
    return " ".join(f"The budget {size!r} is too small. {_probably_meant(size)}" for size in tiny) or None


def _parse(size: object, least: int) -> int | None:
    if isinstance(size, str) and size.strip().lower() == "auto":
        return None
    nbytes, (number, unit) = _bytes_in(size), _as_written(size)
    hint = ""
    if unit in ("k", "m", "g", "t", "p"):
        binary, decimal = (f'"{number}{unit.upper()}{suffix}"' for suffix in ("iB", "B"))
        hint = f"Its unit is ambiguous: write {binary} for powers of 1024, or {decimal} for powers of 1000. "
    elif nbytes is not None and 0 <= nbytes < PAGE and unit in ("", "b") and float(number) % 1:
        hint = f"{_probably_meant(size)} "
    elif nbytes is not None and nbytes >= least:
        return nbytes
    raise BudgetValueError(
        f"Cannot read the budget {size!r}. {hint}Give a positive number of bytes, a size such as "
        '"512MiB" or "1.5 GB", "auto", or a dict of these by tier.'
    )


def _bytes_in(size: object) -> int | None:
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and math.isfinite(size):
        return math.floor(float(size))
    return None


def _as_written(size: object) -> tuple[str, str]:
    """Its number and its unit."""
    if isinstance(size, numbers.Real):
        return f"{float(size):.15g}", ""
    return (split_size(size) if isinstance(size, str) else None) or ("", "")


def _probably_meant(size: object) -> str:
    number, unit = _as_written(size)
    taken = "It is" if unit else "A number with no unit counts bytes, so it is"
    return f'{taken} less than one page of {PAGE} bytes. You probably meant "{number}GiB", or "{number}MiB".'
