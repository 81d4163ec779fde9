"""GGUF's metadata as Python values that remember their types, since llama.cpp insists on them."""

from typing import Any

import numpy as np

# GGUF's ids for the types of values.
STRING, ARRAY = 8, 9
NUMBERS = dict(
    zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12),
        map(np.dtype, ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "u8", "i8", "f8"]),
        strict=True,
    )
)
_IDS = {dtype: kind for kind, dtype in NUMBERS.items()}


class _Int(int):
    kind: int


class _Float(float):
    kind: int


class _List(list[Any]):
    __slots__ = ("item_kind",)
    item_kind: int


def number(value: Any, kind: int) -> Any:
    """A plain Python value, where saving that would choose the same type."""
    if kind_of(value) == kind:
        return value
    typed = _Float(value) if isinstance(value, float) else _Int(value)
    typed.kind = kind
    return typed


def array(items: list[Any], item_kind: int) -> list[Any]:
    if item_kind_of(items) == item_kind:
        return items
    typed = _List(items)
    typed.item_kind = item_kind
    return typed


def kind_of(value: Any) -> int:
    if isinstance(value, _Int | _Float):
        return value.kind
    if isinstance(value, str):
        return STRING
    if isinstance(value, list | tuple | bytes | np.ndarray):
        return ARRAY
    if isinstance(value, np.generic) and value.dtype in _IDS:
        return _IDS[value.dtype]
    if isinstance(value, bool):
        return _IDS[np.dtype(bool)]
    if isinstance(value, float):
        return _IDS[np.dtype("f4")]
    if isinstance(value, int):
        return _narrowest(value, value, "u4 i4 i8 u8")
    raise TypeError(f"GGUF cannot hold a {type(value).__name__}")


def item_kind_of(items: Any) -> int:
    if isinstance(items, _List):
        return items.item_kind
    if isinstance(items, bytes):
        return _IDS[np.dtype("u1")]
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype in _IDS:
        return _IDS[items.dtype]
    types = set(map(type, items))
    if types <= {int}:
        return _narrowest(min(items, default=0), max(items, default=0), "i4 i8 u8")
    kinds = {kind_of(0.0)} if types <= {int, float} else set(map(kind_of, items))
    if len(kinds) > 1:
        raise TypeError("the items of a GGUF array must have one type")
    return kinds.pop()


def _narrowest(least: int, most: int, choices: str) -> int:
    for dtype in map(np.dtype, choices.split()):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return _IDS[dtype]
    raise TypeError("GGUF cannot hold a number of more than 64 bits")
