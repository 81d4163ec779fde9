"""Byte counts, as people write and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    _UNITS[f"{_prefix}ib"] = _UNITS[f"{_prefix}i"] = 1024**_power

_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*")


def split_size(text: str) -> tuple[str, str] | None:
    """The number, and what follows it in lower case, which may be no unit."""
    match = _SIZE.fullmatch(text.lower())
    return None if match is None else (match[1], match[2])


def parse_size(text: str) -> int | None:
    """The whole bytes in "512MiB" or "1.5 GB"; None for anything else, such as the ambiguous "1G"."""
    parts = split_size(text)
    if parts is None or parts[1] not in _UNITS:
        return None
    return int(Fraction(parts[0]) * _UNITS[parts[1]])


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
