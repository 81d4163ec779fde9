"""Byte counts, as people write and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    _UNITS[f"{_prefix}ib"] = _UNITS[f"{_prefix}i"] = 1024**_power

_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*")


def parse_size(text: str) -> int | None:
    """The bytes in "512MiB" or "1.5 GB"; None for anything else, such as the ambiguous "1G"."""
    match = _SIZE.fullmatch(text.lower())
    if match is None or match[2] not in _UNITS:
        return None
    exact = Fraction(match[1]) * _UNITS[match[2]]
    if _UNITS[match[2]] == 1 and exact.denominator != 1:
        return None
    return int(exact)


def format_size(nbytes: int) -> str:
    """Rounds up, so that a least budget copied from a message is enough."""
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= scale:
            whole, hundredths = divmod(ceil_div(nbytes * 100, scale), 100)
            return f"{whole}.{hundredths:02}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{nbytes} B"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
