"""Page-locked host memory, for the blocks of tensors that compute on a GPU.

Pinning is slow, and unpinning waits for the whole device, so a slab stays pinned and is used again. A block
may be scattered over several slabs. So no gap is ever wasted, and the slabs are only as large as their load.
Slabs are cut from a few large ranges of addresses, as the system limits a process's mappings.
"""

import bisect
import itertools
import warnings
from collections import deque
from typing import NamedTuple

from torchspill._gpu import Fence, Gpu
from torchspill._libc import HUGE_PAGE, PAGE
from torchspill._sizes import format_size, round_up
from torchspill.memory.tiers.extents import Extents
from torchspill.memory.tiers.host import HostRegion, HostTier

_BLOCKS_IN_A_RANGE = 64


class Slab(NamedTuple):
    region: HostRegion
    offset: int
    nbytes: int
    is_locked: bool


class Piece(NamedTuple):
    region: HostRegion
    offset: int
    nbytes: int
    #: Where it starts among all of the slabs.
    position: int

    @property
    def address(self) -> int:
        return self.region.address + self.offset

    def buffer(self) -> memoryview:
        return self.region.buffer(self.offset, self.nbytes)

    def show_to_forks(self, shown: bool) -> None:
        self.region.show_to_forks(shown)


class PinnedPool:
    """Its slabs are charged to ``host``. ``free_bytes`` counts pieces that a copy has yet to finish with."""

    def __init__(self, host: HostTier, gpu: Gpu, block_bytes: int) -> None:
        self.locked_bytes = self.free_bytes = 0
        self.can_lock = True
        self._host = host
        self._gpu = gpu
        self._granule = min(block_bytes, HUGE_PAGE)
        self._range_bytes = _BLOCKS_IN_A_RANGE * block_bytes
        self._ranges: dict[HostRegion, Extents] = {}
        self._slabs: dict[int, Slab] = {}  # By position.
        self._positions: list[int] = []
        self._gaps = Extents()
        self._cooling: deque[tuple[Fence, list[Piece]]] = deque()
        # The copies that may still be using some of the gaps.
        self._in_the_gaps = Fence()

    def growth_for(self, nbytes: int) -> int:
        return 0 if nbytes <= self.free_bytes else round_up(nbytes - self.free_bytes, self._granule)

    def take(self, nbytes: int) -> tuple[list[Piece], Fence]:
        """With the copies that must end before it is written. So its writer waits, and not the host."""
        if growth := self.growth_for(nbytes):
            self._grow(growth)
        while self._cooling and self._gaps.largest < nbytes:
            self._reclaim_oldest()
        self.free_bytes -= nbytes
        return list(itertools.starmap(self._piece_at, self._gaps.take_scattered(nbytes))), self._in_the_gaps

    def give(self, pieces: list[Piece], copies: Fence) -> None:
        self.free_bytes += sum([piece.nbytes for piece in pieces])
        self._cooling.append((copies, pieces))

    def release_an_empty_slab(self) -> bool:
        while self._cooling:
            self._reclaim_oldest()
        for position, slab in self._slabs.items():
            if self._gaps.withdraw(position, slab.nbytes):
                self._in_the_gaps.synchronize()
                del self._slabs[position]
                self._positions.remove(position)
                self.free_bytes -= slab.nbytes
                self._release(slab)
                return True
        return False

    def close(self) -> None:
        """For when no block has pieces, or none will be used again."""
        self._gpu.finish_copies()
        self._cooling.clear()
        while self._slabs:
            self._release(self._slabs.popitem()[1])
        self._gaps, self._positions, self._ranges, self.free_bytes = Extents(), [], {}, 0

    def _grow(self, nbytes: int) -> None:
        region = next((each for each, used in self._ranges.items() if used.end + nbytes <= each.nbytes), None)
        region = region or self._host.reserve(max(self._range_bytes, nbytes))
        offset = self._ranges.setdefault(region, Extents()).take(nbytes)
        slab = Slab(region, offset, nbytes, self.can_lock and self._gpu.pin(region.address + offset, nbytes))
        region.commit(offset, nbytes)
        # A page apart, so that no piece spans two slabs. CUDA would refuse to copy it.
        position = self._gaps.end
        self._gaps.end += nbytes + PAGE
        self._gaps.give(position, nbytes)
        self._slabs[position] = slab
        self._positions.append(position)
        self.free_bytes += nbytes
        if slab.is_locked:
            self.locked_bytes += nbytes
        elif self.can_lock:
            self.can_lock = False
            warnings.warn(
                f"CUDA could not pin more than {format_size(self.locked_bytes)} of RAM. The rest is "
                "pageable, so its copies are slower and hold up the host. Raise the limit on locked memory "
                '(`ulimit -l`), or lower budget["cpu"].',
                stacklevel=1,
            )

    def _release(self, slab: Slab) -> None:
        if slab.is_locked:
            self._gpu.unpin(slab.region.address + slab.offset)
            self.locked_bytes -= slab.nbytes
        slab.region.release(slab.offset, slab.nbytes)
        self._ranges[slab.region].give(slab.offset, slab.nbytes)

    def _piece_at(self, position: int, nbytes: int) -> Piece:
        start = self._positions[bisect.bisect_right(self._positions, position) - 1]
        slab = self._slabs[start]
        return Piece(slab.region, slab.offset + position - start, nbytes, position)

    def _reclaim_oldest(self) -> None:
        copies, pieces = self._cooling.popleft()
        self._in_the_gaps = self._in_the_gaps.with_those_of(copies)
        for piece in pieces:
            self._gaps.give(piece.position, piece.nbytes)
