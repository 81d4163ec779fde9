"""Page-locked host memory, for the blocks of tensors that compute on a GPU.

Pinning is slow, and unpinning waits for the whole device, so a slab stays pinned and is used again. A block
may be scattered over several slabs. So no gap is ever wasted, and the slabs are only as large as their load.
"""

import bisect
import itertools
from collections import deque
from typing import NamedTuple

from torchspill._gpu import Event, Gpu
from torchspill._libc import HUGE_PAGE, PAGE
from torchspill._sizes import round_up
from torchspill.memory.tiers.extents import Extents
from torchspill.memory.tiers.host import HostRegion, HostTier


class Piece(NamedTuple):
    slab: HostRegion
    offset: int
    nbytes: int
    #: Where it starts among all of the slabs.
    position: int

    @property
    def address(self) -> int:
        return self.slab.address + self.offset

    def buffer(self) -> memoryview:
        return self.slab.buffer(self.offset, self.nbytes)


class PinnedPool:
    """Its slabs are charged to ``host``. ``free_bytes`` counts pieces that a copy has yet to finish with."""

    def __init__(self, host: HostTier, gpu: Gpu, block_bytes: int) -> None:
        self.nbytes = self.free_bytes = 0
        self._host = host
        self._gpu = gpu
        self._granule = min(block_bytes, HUGE_PAGE)
        self._slabs: dict[int, HostRegion] = {}  # By position.
        self._positions: list[int] = []
        self._gaps = Extents()
        self._cooling: deque[tuple[Event, list[Piece]]] = deque()

    def growth_for(self, nbytes: int) -> int:
        return round_up(max(nbytes - self.free_bytes, 0), self._granule)

    def take(self, nbytes: int) -> list[Piece]:
        """Memory that no copy is using."""
        if growth := self.growth_for(nbytes):
            self._grow(growth)
        while self._cooling and (self._cooling[0][0].query() or self._gaps.free_bytes < nbytes):
            self._reclaim_oldest()
        self.free_bytes -= nbytes
        return list(itertools.starmap(self._piece_at, self._gaps.take_scattered(nbytes)))

    def give(self, pieces: list[Piece], last_copy: Event | None) -> None:
        self.free_bytes += sum(piece.nbytes for piece in pieces)
        if last_copy is None:
            self._reclaim(pieces)
        else:
            self._cooling.append((last_copy, pieces))

    def release_an_empty_slab(self) -> bool:
        while self._cooling:
            self._reclaim_oldest()
        for position, slab in self._slabs.items():
            if self._gaps.withdraw(position, slab.nbytes):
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
        self._gaps, self._positions, self.free_bytes = Extents(), [], 0

    def _grow(self, nbytes: int) -> None:
        slab = self._host.reserve(nbytes)
        self._gpu.pin(slab.address, nbytes)
        slab.commit(0, nbytes)
        # A page apart, so that no piece spans two slabs. CUDA would refuse to copy it.
        position = self._gaps.end
        self._gaps.end += nbytes + PAGE
        self._gaps.give(position, nbytes)
        self._slabs[position] = slab
        self._positions.append(position)
        self.nbytes += nbytes
        self.free_bytes += nbytes

    def _release(self, slab: HostRegion) -> None:
        self._gpu.unpin(slab.address)
        slab.release(0, slab.nbytes)
        self.nbytes -= slab.nbytes

    def _piece_at(self, position: int, nbytes: int) -> Piece:
        start = self._positions[bisect.bisect_right(self._positions, position) - 1]
        return Piece(self._slabs[start], position - start, nbytes, position)

    def _reclaim_oldest(self) -> None:
        self._cooling[0][0].synchronize()
        self._reclaim(self._cooling.popleft()[1])

    def _reclaim(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._gaps.give(piece.position, piece.nbytes)
