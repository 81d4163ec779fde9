"""Says how a storage's bytes follow from the user's files, so that any part can be read when it is wanted.

Note [Sources]
A source is a tree. Its leaves are ranges of files, and its other nodes cut, join or convert. It never
changes, and any thread may read it. A block that has not been written has it for its clean copy.
"""

import bisect
import ctypes
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchspill import _libc
from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._sizes import ceil_div
from torchspill.memory.tiers.source_file import STAGING_BYTES, SourceFile, staging


class Source(ABC):
    def __init__(self, nbytes: int, *inputs: "Source") -> None:
        self.nbytes = nbytes
        # How many bytes of the files all of it takes.
        self.stored_bytes: int = sum(each.stored_bytes for each in inputs)
        self.files: frozenset[SourceFile] = frozenset().union(*(each.files for each in inputs))
        # Reading any of this many bytes takes reading them all.
        self.unit: int = max((each.unit for each in inputs), default=1)
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)

    @abstractmethod
    def read(self, start: int, stop: int, address: int) -> None:
        """Bytes ``start`` to ``stop``. They are good only if its files are then found unchanged."""

    def phase(self, at: int) -> int:
        """How far into a page of memory this byte should go, to be read with no copy."""
        return 0

    def part(self, start: int, stop: int) -> "Source":
        return self if (start, stop) == (0, self.nbytes) else _Part(self, start, stop)

    def matches(self, address: int) -> bool:
        """Whether the memory there has the same bytes."""
        with staging(0) as stage:
            for start in range(0, self.nbytes, STAGING_BYTES):
                count, staged = min(STAGING_BYTES, self.nbytes - start), stage + self.phase(start)
                self.read(start, start + count, staged)
                if _libc.library().memcmp(staged, address + start, count):
                    return False
        for file in self.files:
            file.check_unchanged()
        return True


class FileBytes(Source):
    def __init__(self, file: SourceFile, offset: int, nbytes: int) -> None:
        super().__init__(nbytes)
        self._file, self._offset = file, offset
        self.stored_bytes, self.files = nbytes, frozenset([file])

    def read(self, start: int, stop: int, address: int) -> None:
        self._file.read(self._offset + start, stop - start, address)

    def phase(self, at: int) -> int:
        return (self._offset + at) % PAGE


class Zeros(Source):
    def read(self, start: int, stop: int, address: int) -> None:
        ctypes.memset(address, 0, stop - start)


class _Part(Source):
    def __init__(self, whole: Source, start: int, stop: int) -> None:
        super().__init__(stop - start, whole)
        self._whole, self._start = whole, start
        self.stored_bytes = whole.stored_bytes * self.nbytes // whole.nbytes

    def read(self, start: int, stop: int, address: int) -> None:
        self._whole.read(self._start + start, self._start + stop, address)

    def phase(self, at: int) -> int:
        return self._whole.phase(self._start + at)


class Joined(Source):
    """Each part is cut into as many ``rows``, and these take turns. With one row, they go end to end."""

    def __init__(self, parts: Sequence[Source], rows: int = 1) -> None:
        self._parts = [part for part in parts if part.nbytes]
        self._starts = list(itertools.accumulate((part.nbytes // rows for part in self._parts), initial=0))
        super().__init__(sum(part.nbytes for part in parts), *self._parts)

    def read(self, start: int, stop: int, address: int) -> None:
        while start < stop:
            part, at, left = self._locate(start)
            count = min(left, stop - start)
            part.read(at, at + count, address)
            start, address = start + count, address + count

    def phase(self, at: int) -> int:
        part, at, _ = self._locate(at)
        return part.phase(at)

    def _locate(self, at: int) -> tuple[Source, int, int]:
        """A byte's part, where it is in that, and how many more of that follow it."""
        row, within = divmod(at, self._starts[-1])
        index = bisect.bisect_right(self._starts, within) - 1
        first, last = self._starts[index : index + 2]
        return self._parts[index], row * (last - first) + within - first, last - within


class Converted(Source):
    """Each unit of ``source`` gives one of its own. The last of those may be cut short.

    ``convert(source, target)`` has the bytes of as many units each, as rows.
    """

    def __init__(
        self, source: Source, source_unit: int, unit: int, convert: Callable[[Tensor, Tensor], Any]
    ) -> None:
        self._source, self._source_unit, self._unit, self._convert = source, source_unit, unit, convert
        self._units_at_once = max(STAGING_BYTES // source_unit, 1)
        super().__init__(ceil_div(source.nbytes, source_unit) * unit, source)
        self.unit = max(unit, source.unit)

    def read(self, start: int, stop: int, address: int) -> None:
        unit = self._unit
        while start < stop:
            first, skipped = divmod(start, unit)
            if count := 0 if skipped else min((stop - start) // unit, self._units_at_once):
                self._read_units(first, count, address)
                nbytes = count * unit
            else:
                nbytes = min(unit - skipped, stop - start)
                with staging(unit) as stage:
                    self._read_units(first, 1, stage)
                    ctypes.memmove(address, stage + skipped, nbytes)
            start, address = start + nbytes, address + nbytes

    def _read_units(self, first: int, count: int, address: int) -> None:
        start, nbytes = first * self._source_unit, count * self._source_unit
        with staging(nbytes) as stage, private.as_on_a_new_thread():
            phase = self._source.phase(start)
            stage += phase - phase % math.gcd(self._source_unit, 16)  # Its values must be aligned.
            self._source.read(start, min(start + nbytes, self._source.nbytes), stage)
            self._convert(_rows_at(stage, count, self._source_unit), _rows_at(address, count, self._unit))


class Checked(Source):
    """Gives ``check`` each unit, as a row of bytes, the first time that it is read. That may raise."""

    def __init__(self, source: Source, unit: int, check: Callable[[Tensor], None]) -> None:
        self._source, self._unit, self._check = source, unit, check
        # Where each range that has passed starts and stops, in order.
        self._passed: list[int] = []
        self._lock = threading.Lock()
        super().__init__(source.nbytes, source)

    def read(self, start: int, stop: int, address: int) -> None:
        self._source.read(start, stop, address)
        with self._lock:
            index = bisect.bisect_right(self._passed, start)
            if index % 2 and stop <= self._passed[index]:
                return
        unit, step = self._unit, max(STAGING_BYTES // self._unit, 1)
        first, last = ceil_div(start, unit), stop // unit
        with private.as_on_a_new_thread():
            for at in range(first, last, step):
                self._check(_rows_at(address + at * unit - start, min(step, last - at), unit))
            if stop % unit:  # One that is cut at the start is another read's to check.
                with staging(unit) as stage:
                    self._source.read(last * unit, (last + 1) * unit, stage)
                    self._check(_rows_at(stage, 1, unit))
        with self._lock:
            left, right = bisect.bisect_left(self._passed, start), bisect.bisect_right(self._passed, stop)
            self._passed[left:right] = [start][left % 2 :] + [stop][right % 2 :]

    def phase(self, at: int) -> int:
        return self._source.phase(at)


class SourceRegion:
    """A source as a storage's blocks see it: after its lead, and padded. It stands in for a DiskRegion."""

    def __init__(self, source: Source, lead: int) -> None:
        self.source = source
        self.lead = lead

    def load(self, parts: Sequence[tuple[int, list[memoryview]]]) -> None:
        """Each part is an offset, and the buffers that follow it. Neighbours are read together."""
        runs: list[list[int]] = []
        for offset, targets in parts:
            for target in targets:
                start, address = offset - self.lead, _libc.address_of(target)
                if runs and runs[-1][1:] == [start, address - start]:
                    runs[-1][1] += len(target)
                else:
                    runs.append([start, start + len(target), address - start])
                offset += len(target)
        try:
            for start, stop, origin in runs:
                if (start := max(start, 0)) < (stop := min(stop, self.source.nbytes)):
                    self.source.read(start, stop, origin + start)
        finally:  # A change would also explain any other error.
            for file in self.source.files:
                file.check_unchanged()

    def read_unaligned(self, block: tuple[int, int], offset: int, target: memoryview) -> None:
        self.load([(offset, [target])])

    def has_checksum(self, offset: int) -> bool:
        return False

    def stored_bytes_of(self, nbytes: int) -> int:
        return nbytes * self.source.stored_bytes // self.source.nbytes


def _rows_at(address: int, rows: int, row_bytes: int) -> Tensor:
    storage = private.storage_at(address, rows * row_bytes)
    return private.tensor_over(storage, torch.uint8, 0, (rows, row_bytes), (row_bytes, 1))
