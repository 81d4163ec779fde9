"""Walks over a GGUF file's header, keeping nothing, to refuse one that would take too much memory to read.

The largest real vocabularies have under a million strings and numbers each, in about 20 MB.
"""

import os
import struct
from typing import Any, BinaryIO

import numpy as np

from torchspill._sizes import MIB
from torchspill.quant.files import gguf_values as values

_BYTES, _KEYS, _TENSORS = "bytes in its header", "metadata keys", "tensors"
_NUMBERS, _STRINGS, _ARRAYS = (
    f"{what} in its metadata's arrays" for what in ("numbers", "strings", "arrays")
)
_DEPTH, _NAME, _DIMENSIONS = "levels of nested arrays", "bytes in a name", "dimensions in a tensor"
_LIMITS = {
    _BYTES: 128 * MIB,
    _KEYS: 1 << 17,
    _TENSORS: 60_000,  # Each is a mapping, of which Linux gives a process 65,530 by default.
    _NUMBERS: 1 << 23,
    _STRINGS: 1 << 22,
    _ARRAYS: 1 << 20,
    _DEPTH: 16,
    _NAME: 1 << 16,
    _DIMENSIONS: 64,
}
# The gguf package's reader lists the header's own fields under these.
_RESERVED_KEYS = ("GGUF.version", "GGUF.tensor_count", "GGUF.kv_count")
_U32, _U64, _ARRAY_HEAD, _COUNTS = map(struct.Struct, ("<I", "<Q", "<IQ", "<QQ"))


class OverLimitError(ValueError):
    """The header may be sound, but it is too large."""


def _check(what: str, count: int) -> None:
    if count > _LIMITS[what]:
        raise OverLimitError(f"it has at least {count:,} {what}, over the limit of {_LIMITS[what]:,}")


def check_length(value: Any) -> None:
    """Of a value to save, which would take minutes to encode before ``check_header`` saw it."""
    if isinstance(value, list | tuple | bytes | np.ndarray) and len(value):
        count = value.size if isinstance(value, np.ndarray) else len(value)
        _check(_STRINGS if isinstance(value[0], str) else _NUMBERS, count)


def check_header(file: BinaryIO) -> None:
    """Raises ValueError unless all that the header counts is in the file, and within the limits."""
    if file.read(4) != b"GGUF":
        raise ValueError("it does not begin with GGUF's magic number")
    _Walk(file).header()


class _Walk:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._at, self._size = file.tell(), os.fstat(file.fileno()).st_size
        self._end = min(self._size, _LIMITS[_BYTES])
        self._counts = dict.fromkeys(_LIMITS, 0)

    def header(self) -> None:
        (version,) = self._read(_U32)
        if version not in (2, 3):
            raise ValueError(f"it is version {version}" if version & 0xFFFF else "it is big-endian")
        tensors, keys = self._read(_COUNTS)
        self._count(_KEYS, keys, least_bytes=13)
        self._count(_TENSORS, tensors, least_bytes=24)
        for _ in range(keys):
            if (key := self._name()) in _RESERVED_KEYS:
                raise ValueError(f"its metadata has the reserved key {key!r}")
            self._values(self._read(_U32)[0], count=1, depth=0)
        for _ in range(tensors):
            self._name()
            (dimensions,) = self._read(_U32)
            _check(_DIMENSIONS, dimensions)
            self._skip(8 * dimensions + 12)

    def _values(self, kind: int, count: int, depth: int) -> None:
        if kind in values.NUMBERS:
            self._count(_NUMBERS, count if depth else 0, values.NUMBERS[kind].itemsize)
            self._skip(count * values.NUMBERS[kind].itemsize)
        elif kind == values.STRING:
            self._count(_STRINGS, count if depth else 0, _U64.size)
            self._strings(count)
        elif kind == values.ARRAY:
            self._count(_ARRAYS, count if depth else 0, _ARRAY_HEAD.size)
            for _ in range(count):
                _check(_DEPTH, depth + 1)
                item_kind, length = self._read(_ARRAY_HEAD)
                self._values(item_kind, length, depth + 1)
        elif count:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")

    def _strings(self, count: int) -> None:
        """The loop that a vocabulary spends its time in."""
        read, seek = self._file.read, self._file.seek
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            self._advance(8 + length)
            seek(length, os.SEEK_CUR)

    def _count(self, what: str, count: int, least_bytes: int) -> None:
        self._check_room(count * least_bytes)
        self._counts[what] += count
        _check(what, self._counts[what])

    def _name(self) -> str:
        (length,) = self._read(_U64)
        self._check_room(length)
        _check(_NAME, length)
        self._advance(length)
        name = self._file.read(length)
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise ValueError(f"the name {name[:100]!r} is not UTF-8") from None

    def _read(self, layout: struct.Struct) -> tuple[int, ...]:
        self._advance(layout.size)
        return layout.unpack(self._file.read(layout.size))

    def _skip(self, nbytes: int) -> None:
        self._advance(nbytes)
        self._file.seek(nbytes, os.SEEK_CUR)

    def _advance(self, nbytes: int) -> None:
        if self._at + nbytes > self._end:
            self._check_room(nbytes)
            _check(_BYTES, self._at + nbytes)
        self._at += nbytes

    def _check_room(self, nbytes: int) -> None:
        if self._at + nbytes > self._size:
            raise ValueError(f"it needs {nbytes:,} bytes at {self._at:,}, but has only {self._size:,} in all")
