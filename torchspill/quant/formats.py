"""The table of GGML's formats. It drives sizes, checks, the codecs and the choice of kernel.

A block's value is ``d * scale * (code - zero) + offset``. ``scale`` is a small integer for each ``part`` of a
K-quant's block, and 1 elsewhere. ``offset`` is ``m``, or ``-dmin`` times a small integer for each part, or 0.
Where a format has ``levels``, the one that a code names stands for ``code - zero``.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchspill._optional import require
from torchspill.errors import OptionError


class Plane(NamedTuple):
    """Some bits of each code. ``run`` bytes hold 8 / ``bits`` runs of codes, the first in the lowest bits."""

    field: str
    bits: int
    run: int


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    ggml_id: int
    block: int
    #: The bytes of each field, in order.
    fields: dict[str, int]
    #: From the codes' lowest bits to their highest.
    planes: tuple[Plane, ...] = ()
    zero: int = 0
    #: The values that share a small scale, in a K-quant.
    part: int | None = None
    #: The range of the small scales and minimums.
    scale_range: tuple[int, int] = (0, 0)
    levels: tuple[int, ...] = ()
    #: For a format that is plain floats.
    dtype: torch.dtype | None = None
    #: What serves, at no less precision, for a width that is no multiple of the block.
    narrower: str | None = None
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", sum(self.fields.values()))

    def bytes_of(self, values: int) -> int:
        return values // self.block * self.nbytes

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def has_offset(self) -> bool:
        return "m" in self.fields or "dmin" in self.fields

    @property
    def is_foreign(self) -> bool:
        """Only the ``gguf`` package can decode it."""
        return not self.planes and self.dtype is None


_NIBBLES, _BYTES = (Plane("low", 4, 16),), (Plane("low", 8, 1),)
_FIVE_BITS = (*_NIBBLES, Plane("high", 1, 1))
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# fmt: off
FORMATS = {each.name: each for each in (
    Format("F32", 0, 1, {"value": 4}, dtype=torch.float32),
    Format("F16", 1, 1, {"value": 2}, dtype=torch.float16),
    Format("BF16", 30, 1, {"value": 2}, dtype=torch.bfloat16),
    Format("Q4_0", 2, 32, {"d": 2, "low": 16}, _NIBBLES, zero=8),
    Format("Q4_1", 3, 32, {"d": 2, "m": 2, "low": 16}, _NIBBLES),
    Format("Q5_0", 6, 32, {"d": 2, "high": 4, "low": 16}, _FIVE_BITS, zero=16),
    Format("Q5_1", 7, 32, {"d": 2, "m": 2, "high": 4, "low": 16}, _FIVE_BITS),
    # Codes of 8 bits are signed.
    Format("Q8_0", 8, 32, {"d": 2, "low": 32}, _BYTES),
    # ggml's size. The gguf package says 40 bytes.
    Format("Q8_1", 9, 32, {"d": 2, "s": 2, "low": 32}, _BYTES),
    Format("Q2_K", 10, 256, {"scales": 16, "low": 64, "d": 2, "dmin": 2},
           (Plane("low", 2, 32),), part=16, scale_range=(0, 15), narrower="Q4_0"),
    Format("Q3_K", 11, 256, {"high": 32, "low": 64, "scales": 12, "d": 2},
           (Plane("low", 2, 32), Plane("high", 1, 32)), zero=4, part=16, scale_range=(-32, 31),
           narrower="Q4_0"),
    Format("Q4_K", 12, 256, {"d": 2, "dmin": 2, "scales": 12, "low": 128},
           (Plane("low", 4, 32),), part=32, scale_range=(0, 63), narrower="Q5_0"),
    Format("Q5_K", 13, 256, {"d": 2, "dmin": 2, "scales": 12, "high": 32, "low": 128},
           (Plane("low", 4, 32), Plane("high", 1, 32)), part=32, scale_range=(0, 63), narrower="Q5_1"),
    Format("Q6_K", 14, 256, {"low": 128, "high": 64, "scales": 16, "d": 2},
           (Plane("low", 4, 64), Plane("high", 2, 32)), zero=32, part=16, scale_range=(-128, 127),
           narrower="Q8_0"),
    Format("Q8_K", 15, 256, {"d": 4, "low": 256, "sums": 32}, _BYTES, narrower="Q8_0"),
    Format("IQ4_NL", 20, 32, {"d": 2, "low": 16}, _NIBBLES, levels=_NONLINEAR),
    Format("IQ4_XS", 23, 256, {"d": 2, "scales": 6, "low": 128}, _NIBBLES, part=32, scale_range=(-32, 31),
           levels=_NONLINEAR, narrower="IQ4_NL"),
    # Its d is 2 ** (exponent - 128).
    Format("MXFP4", 39, 32, {"exponent": 1, "low": 16}, _NIBBLES, levels=_TWICE_FP4),
)}
# fmt: on

#: By id, the GGML types that are torch's own.
PLAIN_TYPES = {each.ggml_id: each.dtype for each in FORMATS.values() if each.dtype is not None}
PLAIN_TYPES |= {24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64, 28: torch.float64}


def _spelling(name: str) -> str:
    return name.upper().replace("_", "")


_BY_SPELLING = {_spelling(name): each for name, each in FORMATS.items()}
_BY_ID = {each.ggml_id: each for each in FORMATS.values()}


def format_named(name: Any, *also: str) -> Format:
    """One of the table's. ``also`` is for the message: the other names that the caller takes."""
    if not isinstance(name, str) or _spelling(name) not in _BY_SPELLING:
        raise OptionError(f"Cannot quantize to {name!r}. The formats are {', '.join([*FORMATS, *also])}.")
    return _BY_SPELLING[_spelling(name)]


def stored_format(key: str | int) -> Format:
    """By GGML's name or id: one of the table's, or one that the ``gguf`` package knows."""
    known = FORMATS.get(key) if isinstance(key, str) else _BY_ID.get(key)
    if known is None and isinstance(key, str):
        known = _BY_SPELLING.get(_spelling(key))
    if known is not None:
        return known
    gguf = require("gguf", f"The GGML type {key!r}")
    for kind, (block, nbytes) in gguf.GGML_QUANT_SIZES.items():
        if key in (kind.name, kind.value) and block > 1:
            return Format(kind.name, kind.value, block, {"blocks": nbytes})
    raise OptionError(f"The GGML type {key!r} is unknown, also to the gguf package.")
