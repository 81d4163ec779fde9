"""The disk tier: regions are extents of one spill file."""

import threading
import warnings
from collections import deque
from pathlib import Path

from torchspill._libc import PAGE
from torchspill._sizes import MIB, format_size, round_up
from torchspill.errors import BudgetError
from torchspill.memory.tiers.base import Region, Tier
from torchspill.memory.tiers.extents import Extents
from torchspill.memory.tiers.folder import default_folder, is_in_ram
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.spill_file import SpillFile

_STAGING_BYTES = 2 * MIB


class DiskRegion(Region):
    """An extent is charged whole when it is reserved, so committing and releasing change nothing."""

    def __init__(self, file: SpillFile, start: int, nbytes: int, freed: deque[tuple[int, int]]) -> None:
        self.file = file
        self.start = start
        self.nbytes = nbytes
        self._freed = freed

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

    def write_unaligned(self, lead: int, source: memoryview) -> None:
        """Fills the region, after its first ``lead`` bytes, from memory that direct I/O would refuse."""
        staging, offset = _staging_buffer(), 0
        while source:
            count = min(len(source), _STAGING_BYTES - lead)
            staging[lead : lead + count] = source[:count]
            self.write(offset, staging[: round_up(lead + count, PAGE)])
            offset, lead, source = offset + _STAGING_BYTES, 0, source[count:]

    def read_unaligned(self, offset: int, target: memoryview) -> None:
        """Reads any range into any memory."""
        staging = _staging_buffer()
        while target:
            skip = offset % PAGE
            count = min(len(target), _STAGING_BYTES - skip)
            self.read(offset - skip, staging[: round_up(skip + count, PAGE)])
            target[:count] = staging[skip : skip + count]
            offset, target = offset + count, target[count:]


def _staging_buffer() -> memoryview:
    return HostTier(_STAGING_BYTES).reserve(_STAGING_BYTES).buffer(0, _STAGING_BYTES)


class DiskTier(Tier):
    """``used_bytes`` reaches to the end of the last extent, since the gaps before it take space too."""

    name = "disk"

    def __init__(self, folder: Path | None = None, budget: int | None = None) -> None:
        super().__init__()
        self.folder = default_folder() if folder is None else folder
        self.budget = budget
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
            region = DiskRegion(self._file, self._extents.take(nbytes), nbytes, self._freed)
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
