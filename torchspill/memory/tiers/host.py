"""Host RAM, mapped directly so that what is released leaves the process at once."""

import ctypes
import mmap

from torchspill import _libc
from torchspill import _torch as private
from torchspill._libc import HUGE_PAGE, PAGE
from torchspill._sizes import MIB, round_up
from torchspill.memory.tiers.base import Region, Tier


class HostRegion(Region):
    """Page-aligned memory, fit for direct I/O. A part that has just been committed reads as zeros."""

    def __init__(self, tier: "HostTier", nbytes: int, huge_pages: bool) -> None:
        self.nbytes = nbytes
        self._tier = tier
        huge_bytes = nbytes // HUGE_PAGE * HUGE_PAGE if huge_pages else 0
        alignment = HUGE_PAGE if huge_bytes else PAGE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _libc.MAP_NORESERVE
        self._map = mmap.mmap(-1, nbytes + alignment - PAGE, flags=flags)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.address = round_up(start, alignment)
        self._skipped = self.address - start
        self._seen_by_forks = False
        # Without this, each forked DataLoader worker would keep its own copy of the budget alive.
        _libc.advise(start, len(self._map), _libc.MADV_WIPEONFORK)
        # Huge pages fault in about nine times faster, but one that overhangs a block would break the budget.
        _libc.advise(start, len(self._map), mmap.MADV_NOHUGEPAGE)
        if huge_bytes:
            _libc.advise(self.address, huge_bytes, mmap.MADV_HUGEPAGE)

    def show_to_forks(self, shown: bool) -> None:
        if shown != self._seen_by_forks:
            self._seen_by_forks = shown
            advice = _libc.MADV_KEEPONFORK if shown else _libc.MADV_WIPEONFORK
            _libc.advise(self.address - self._skipped, len(self._map), advice)

    def buffer(self, offset: int, nbytes: int) -> memoryview:
        start = self._skipped + offset
        return memoryview(self._map)[start : start + nbytes]

    def commit(self, offset: int, nbytes: int) -> None:
        self._tier.charge(nbytes)

    def release(self, offset: int, nbytes: int) -> None:
        _libc.advise(self.address + offset, nbytes, mmap.MADV_DONTNEED)
        self._tier.charge(-nbytes)

    def write(self, offset: int, source: memoryview) -> None:
        self.buffer(offset, len(source))[:] = source

    def read(self, offset: int, target: memoryview) -> None:
        target[:] = self.buffer(offset, len(target))

    def clear(self) -> None:
        ctypes.memset(self.address, 0, self.nbytes)


class HostTier(Tier):
    """Keeps committed regions for reuse, which saves their page faults. They count as used."""

    name = "cpu"

    def __init__(self, block_bytes: int) -> None:
        super().__init__()
        self.pooled_bytes = 0
        self._huge_pages = block_bytes % HUGE_PAGE == 0
        self._pool_by_age: dict[HostRegion, None] = {}
        self._pool_by_size: dict[int, dict[HostRegion, None]] = {}

    def reserve(self, nbytes: int, block_bytes: int = 0) -> HostRegion:
        """``block_bytes``, for one that is cut finer than most."""
        return HostRegion(self, nbytes, self._huge_pages and block_bytes % HUGE_PAGE == 0)

    def pool(self, region: HostRegion) -> None:
        """Takes a region that is wholly committed."""
        region.show_to_forks(False)
        self._pool_by_age[region] = None
        self._pool_by_size.setdefault(region.nbytes, {})[region] = None
        self.pooled_bytes += region.nbytes

    def has_pooled(self, nbytes: int) -> bool:
        return nbytes in self._pool_by_size

    def take_pooled(self, nbytes: int) -> HostRegion:
        """A committed region that still holds its last contents."""
        return self._unpool(next(reversed(self._pool_by_size[nbytes])))

    def release_oldest_pooled(self) -> None:
        region = self._unpool(next(iter(self._pool_by_age)))
        region.release(0, region.nbytes)

    def close(self) -> None:
        while self.pooled_bytes:
            self.release_oldest_pooled()

    def _unpool(self, region: HostRegion) -> HostRegion:
        same_size = self._pool_by_size[region.nbytes]
        del self._pool_by_age[region], same_size[region]
        if not same_size:
            del self._pool_by_size[region.nbytes]
        self.pooled_bytes -= region.nbytes
        return region


def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Large copies go through torch, which uses all of its threads."""
    if nbytes < MIB:
        _libc.quick_library().memmove(target, source, nbytes)
        return
    with private.without_dispatch():
        private.storage_at(target, nbytes).copy_(private.storage_at(source, nbytes))
