"""Host RAM, mapped directly so that what is released leaves the process at once."""

import ctypes
import mmap
from typing import NamedTuple

from torchspill import _libc
from torchspill import _torch as private
from torchspill._libc import HUGE_PAGE, PAGE
from torchspill._sizes import MIB, round_up
from torchspill.memory.tiers.base import Region, Tier

_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _libc.MAP_NORESERVE
# Each may add two mappings, of which Linux gives a process 65,530 by default.
_MOST_PARTS_MOVED = 8192


class HostRegion(Region):
    """Page-aligned memory, fit for direct I/O. A part that has just been committed reads as zeros."""

    def __init__(self, tier: "HostTier", nbytes: int, huge_pages: bool) -> None:
        self.nbytes = nbytes
        self._tier = tier
        huge_bytes = nbytes // HUGE_PAGE * HUGE_PAGE if huge_pages else 0
        alignment = HUGE_PAGE if huge_bytes else PAGE
        self._moved_to: set[int] = set()
        self._map = mmap.mmap(-1, nbytes + alignment - PAGE, flags=_ANONYMOUS)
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

    def __del__(self) -> None:
        self._tier.parts_moved -= len(self._moved_to)

    def take_pages(self, offset: int, source: int, nbytes: int) -> bool:
        """Moves huge pages here from that address. If it cannot, the part has none."""
        address = self.address + offset
        if not (is_moved := _libc.move_pages(source, address, nbytes)):
            _libc.map_memory(nbytes, _libc.READ_WRITE, _ANONYMOUS | _libc.MAP_FIXED, address)
            _libc.advise(address, nbytes, mmap.MADV_HUGEPAGE)
        _libc.advise(address, nbytes, _libc.MADV_KEEPONFORK if self._seen_by_forks else _libc.MADV_WIPEONFORK)
        self._tier.parts_moved += offset not in self._moved_to
        self._moved_to.add(offset)
        return is_moved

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

    def clear(self, offset: int, nbytes: int) -> None:
        ctypes.memset(self.address + offset, 0, nbytes)


class _Part(NamedTuple):
    region: HostRegion
    offset: int
    nbytes: int

    @property
    def is_whole(self) -> bool:
        return self.nbytes == self.region.nbytes


class HostTier(Tier):
    """Keeps committed memory for reuse, which saves faulting and zeroing it. That counts as used."""

    name = "cpu"

    def __init__(self, block_bytes: int) -> None:
        super().__init__()
        self.pooled_bytes = self.parts_moved = 0
        self._huge_pages = block_bytes % HUGE_PAGE == 0
        self._pool_by_age: dict[_Part, None] = {}
        self._pool_by_size: dict[tuple[int, bool], dict[_Part, None]] = {}

    def reserve(self, nbytes: int, block_bytes: int = 0) -> HostRegion:
        """``block_bytes``, for one that is cut finer than most."""
        return HostRegion(self, nbytes, self._huge_pages and block_bytes % HUGE_PAGE == 0)

    def pool(self, region: HostRegion, offset: int, nbytes: int) -> None:
        """Takes a committed part, or releases it if no other block could have it."""
        part = _Part(region, offset, nbytes)
        if part.is_whole:
            region.show_to_forks(False)
        elif nbytes % HUGE_PAGE or not self._huge_pages or self.parts_moved >= _MOST_PARTS_MOVED:
            region.release(offset, nbytes)
            return
        self._pool_by_age[part] = None
        self._pool_by_size.setdefault((nbytes, part.is_whole), {})[part] = None
        self.pooled_bytes += nbytes

    def has_pooled(self, nbytes: int, *, whole: bool) -> bool:
        return (nbytes, whole) in self._pool_by_size

    def take_pooled(self, nbytes: int) -> HostRegion:
        """A committed region that still holds its last contents."""
        return self._unpool(next(reversed(self._pool_by_size[nbytes, True]))).region

    def commit_from_pool(self, region: HostRegion, offset: int, nbytes: int) -> None:
        """Gives part of a region pages that still hold their last contents."""
        if (own := _Part(region, offset, nbytes)) in self._pool_by_age:
            self._unpool(own)
            return
        part = self._unpool(next(reversed(self._pool_by_size[nbytes, False])))
        if not region.take_pages(offset, part.region.address + part.offset, nbytes):
            part.region.release(part.offset, nbytes)
            region.commit(offset, nbytes)
            self.parts_moved += _MOST_PARTS_MOVED  # Linux before 5.7 cannot.

    def release_oldest_pooled(self) -> None:
        region, offset, nbytes = self._unpool(next(iter(self._pool_by_age)))
        region.release(offset, nbytes)

    def close(self) -> None:
        while self.pooled_bytes:
            self.release_oldest_pooled()

    def _unpool(self, part: _Part) -> _Part:
        same_size = self._pool_by_size[key := (part.nbytes, part.is_whole)]
        del self._pool_by_age[part], same_size[part]
        if not same_size:
            del self._pool_by_size[key]
        self.pooled_bytes -= part.nbytes
        return part


def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Large copies go through torch, which uses all of its threads."""
    if nbytes < MIB:
        _libc.quick_library().memmove(target, source, nbytes)
        return
    with private.without_dispatch():
        private.storage_at(target, nbytes).copy_(private.storage_at(source, nbytes))
