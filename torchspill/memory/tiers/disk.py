"""The disk tier: regions are extents of one spill file."""

import threading
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from torchspill._libc import PAGE
from torchspill._sizes import MIB, format_size, round_up
from torchspill.errors import BudgetError
from torchspill.memory.tiers.base import Region, Tier
from torchspill.memory.tiers.checksums import ChangedBytesError, checksum_of
from torchspill.memory.tiers.extents import Extents
from torchspill.memory.tiers.folder import default_folder, is_in_ram
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.spill_file import SpillFile

_STAGING_BYTES = 2 * MIB


class DiskRegion(Region):
    """An extent is charged whole when it is reserved, so committing and releasing change nothing.

    With ``checksums``, it has one for each block that was stored, by offset.
    """

    def __init__(
        self, file: SpillFile, start: int, nbytes: int, freed: deque[tuple[int, int]], checksums: bool
    ) -> None:
        self.file = file
        self.start = start
        self.nbytes = nbytes
        self._freed = freed
        self._checksums: dict[int, int] | None = {} if checksums else None

    def __del__(self) -> None:
        self._freed.append((self.start, self.nbytes))

    def commit(self, offset: int, nbytes: int) -> None:
        pass

    def release(self, offset: int, nbytes: int) -> None:
        pass

    def write(self, offset: int, source: memoryview) -> None:
        self.file.write(self.start + offset, source)

    def read(self, offset: int, target: memoryview) -> None:
        self.file.read(self.start + offset, target)

    # --- Whole blocks ---

    def note_stored(self, offset: int, sources: list[memoryview]) -> None:
        if self._checksums is not None:
            self._checksums[offset] = checksum_of(sources)

    def check_loaded(self, offset: int, targets: list[memoryview]) -> None:
        if self._checksums is not None:
            self._compare(offset, checksum_of(targets))

    def check(self, offset: int, nbytes: int) -> None:
        """Reads a block only to compare it with its checksum, if it has one."""
        if self.has_checksum(offset):
            self._compare(offset, checksum_of(self._staged(offset, nbytes)))

    def has_checksum(self, offset: int) -> bool:
        return self._checksums is not None and offset in self._checksums

    def stored_bytes_of(self, nbytes: int) -> int:
        return nbytes

    def forget_checksums(self) -> None:
        """Its blocks may be written unseen. Each gets a new one when it is next loaded or stored."""
        if self._checksums is not None:
            self._checksums.clear()

    def _compare(self, offset: int, checksum: int) -> None:
        assert self._checksums is not None
        if self._checksums.setdefault(offset, checksum) != checksum:
            raise ChangedBytesError

    # --- Memory that direct I/O would refuse ---

    def write_unaligned(self, lead: int, source: memoryview, block_bytes: int | None = None) -> None:
        """Fills the region after its first ``lead`` bytes, as blocks of this size."""
        block_bytes = block_bytes or self.nbytes
        for offset in range(0, self.nbytes, block_bytes):
            stop = min(offset + block_bytes, self.nbytes)
            written = self._write_staged(offset, stop, lead, source)
            if self._checksums is None:
                deque(written, maxlen=0)
            else:
                self._checksums[offset] = checksum_of(written)

    def _write_staged(self, start: int, stop: int, lead: int, source: memoryview) -> Iterator[memoryview]:
        staging = _staging_buffer()
        for at in range(start, stop, _STAGING_BYTES):
            part = staging[: stop - at]
            _copy_overlap(part, at, source, lead)
            self.write(at, part)
            yield part

    def read_unaligned(self, block: tuple[int, int], offset: int, target: memoryview) -> None:
        """Reads from ``offset``, within the block that has this offset and size. A check reads all of it."""
        start, nbytes = block
        if not (is_checked := self.has_checksum(start)):
            start = offset - offset % PAGE
            nbytes = round_up(offset + len(target), PAGE) - start

        def parts() -> Iterator[memoryview]:
            for index, part in enumerate(self._staged(start, nbytes)):
                _copy_overlap(target, offset, part, start + index * _STAGING_BYTES)
                yield part

        if is_checked:
            self._compare(start, checksum_of(parts()))
        else:
            deque(parts(), maxlen=0)

    def _staged(self, offset: int, nbytes: int) -> Iterator[memoryview]:
        """Each part is good until the next is taken."""
        staging = _staging_buffer()
        for at in range(offset, offset + nbytes, _STAGING_BYTES):
            part = staging[: offset + nbytes - at]
            self.read(at, part)
            yield part


def _copy_overlap(target: memoryview, target_at: int, source: memoryview, source_at: int) -> None:
    first, last = max(target_at, source_at), min(target_at + len(target), source_at + len(source))
    if first < last:
        target[first - target_at : last - target_at] = source[first - source_at : last - source_at]


def _staging_buffer() -> memoryview:
    return HostTier(_STAGING_BYTES).reserve(_STAGING_BYTES).buffer(0, _STAGING_BYTES)


class DiskTier(Tier):
    """``used_bytes`` reaches to the end of the last extent, since the gaps before it take space too."""

    name = "disk"

    def __init__(
        self, folder: Path | None = None, budget: int | None = None, checksums: bool = False
    ) -> None:
        super().__init__()
        self.folder = default_folder() if folder is None else folder
        self.budget = budget
        self.has_checksums = checksums
        self._file: SpillFile | None = SpillFile(self.folder)
        self._extents = Extents()
        self._lock = threading.Lock()
        # Regions die on any thread, at any moment, so they only queue their extents.
        self._freed: deque[tuple[int, int]] = deque()
        if is_in_ram(self.folder):
            warnings.warn(
                f"The spill folder {self.folder} is in RAM (tmpfs), so spilling there saves no memory. "
                "Pass spill_dir= a folder on a disk.",
                stacklevel=4,
            )

    @property
    def direct(self) -> bool:
        return self._file is not None and self._file.direct

    def reserve(self, nbytes: int) -> DiskRegion:
        if self._file is None:
            raise ValueError("The disk tier is closed.")
        with self._lock:
            while self._freed:
                self._extents.give(*self._freed.popleft())
            start = self._extents.take(nbytes)
            region = DiskRegion(self._file, start, nbytes, self._freed, self.has_checksums)
            end = self._extents.end
            try:
                self._check_budget(end)
                self._file.grow(end)
            except BaseException:
                del region  # The traceback would keep the extent taken.
                raise
            self.charge(end - self.used_bytes)
            return region

    def close(self) -> None:
        """The file goes with its last region."""
        self._file = None
        self.used_bytes = 0

    def _check_budget(self, end: int) -> None:
        if self.budget is not None and end > self.budget:
            raise BudgetError(
                f"The disk budget of {format_size(self.budget)} is used up in {self.folder}: at least "
                f'{format_size(end)} is needed. Raise budget["disk"] or budget["cpu"]. '
                "The values are still in memory.",
                end,
            )
