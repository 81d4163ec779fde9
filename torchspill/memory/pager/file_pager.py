"""What a pager does for weights that are read from the user's files. See Note [Sources].

Such a storage is born in blocks, with nothing read. If there is room for it in place, it moves there when an
op first wants most of it. So a model that fits runs as fast as any, and an expert that is never routed to is
never read.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._sizes import ceil_div, round_up
from torchspill.errors import TorchspillError
from torchspill.memory.options import Options
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.pager.gpu_pager import GpuPager
from torchspill.memory.pager.leases import Lease, Span
from torchspill.memory.stateful.blocks import Backing, Block, FileCopy, Label, Mode, Place
from torchspill.memory.stateful.storage import ALIGNMENT, PagedStorage
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.source_file import SourceFile
from torchspill.memory.tiers.sources import Source, SourceRegion

# Where a unit lies across two blocks, it is read for each.
_UNITS_IN_A_BLOCK = 4


class FilePager(GpuPager):
    def __init__(self, options: Options, disk: DiskTier, allocator: Allocator) -> None:
        # Each file that weights were loaded from, and why they were copied, if they were.
        self.files: dict[Path, str | None] = {}
        self._born_in_blocks: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        super().__init__(options, disk, allocator)

    # --- Making ---

    def create_unused(self, nbytes: int, label: Label, grain: int) -> PagedStorage:
        """A storage of zeros on the CPU, in blocks whatever the room."""
        storage = self._new_in_blocks(Backing(label, nbytes, is_unused=True, grain=grain))
        self._born_in_blocks.add(storage)
        self.ram.has_sources = True
        return storage

    def give_source(self, storage: PagedStorage, source: Source, alignment: int = 1) -> None:
        """In place of all that it had. Its address will be a multiple of ``alignment``."""
        lead, backing = source.phase(0), storage.backing
        if source.unit > backing.grain // _UNITS_IN_A_BLOCK > 0:
            units = _UNITS_IN_A_BLOCK if source.unit % PAGE else ceil_div(backing.grain, source.unit)
            backing.grain = min(round_up(units * source.unit, PAGE), self.block_bytes)
        self.ram.free(backing, storage.blocks)
        self._born_in_blocks.add(storage)
        self._cut_over(storage, SourceRegion(source, 0 if lead % alignment else lead))

    def _cut_over(self, storage: PagedStorage, region: SourceRegion) -> None:
        backing = storage.backing
        backing.source, backing.lead = region, region.lead
        storage.move_to_blocks(self._new_blocks(backing))
        for block in storage.blocks:
            block.copy = FileCopy(region, block.start)
            block.place(self.ram.disk.name)

    def copy_from(self, files: Iterable[SourceFile]) -> None:
        """Reads all that comes from these files, so that nothing depends on them."""
        unwanted = set(files)
        for storage in list(self._born_in_blocks):
            if (region := storage.backing.source) is None or unwanted.isdisjoint(region.source.files):
                continue
            self.before_use([(storage, 0, storage.nbytes, Mode.READ)])
            for block in storage.blocks:
                if block.copy is not None and block.copy.region is region:
                    lease = self.leases.take_block("load", storage.blocks, block, Mode.WRITE)
                    block.copy = None
                    self.leases.release(lease, succeeded=True)
            storage.backing.source = None

    def bytes_in_files(self) -> int:
        """Of the blocks that are nowhere else."""
        blocks = (block for storage in self.storages for block in storage.blocks if not block.is_in_ram)
        return sum(b.size for b in blocks if b.copy is not None and isinstance(b.copy.region, SourceRegion))

    # --- Into place, and back ---

    def lease(self, op: str, spans: Sequence[Span]) -> Lease:
        if self.ram.has_sources:
            self.before_use(spans)
        return super().lease(op, spans)

    def before_use(self, spans: Sequence[Span]) -> None:
        """Nothing of a storage may be brought into memory before this."""
        in_place, wanted = self.in_place[private.CPU], dict[PagedStorage, int]()
        for storage, start, stop, _ in spans:
            backing = storage.backing
            if backing.is_unused or (in_place.promised and backing.place is Place.BLOCKS):
                wanted[storage] = wanted.get(storage, 0) + stop - start
        for storage, nbytes in wanted.items():
            if storage.backing.is_unused:
                storage.backing.is_unused = False
                self._keep_room()
            at_hand = storage.backing.blocks_in_memory * (storage.backing.grain or self.block_bytes)
            if not in_place.has_everything or 2 * max(nbytes, at_hand) > storage.nbytes:
                self._move_into_place(storage)

    def _keep_room(self, arriving: PagedStorage | None = None) -> None:
        """A pass will want all that is unused. A load makes much that nothing will."""
        if (in_place := self.in_place[private.CPU]).has_everything:
            is_in_a_pass = self.in_forward or private.in_backward()
            waiting = (s.backing for s in self._born_in_blocks if s.blocks and s is not arriving)
            in_place.promised = sum(b.padded_bytes for b in waiting if is_in_a_pass or not b.is_unused)
            if in_place.needs_narrowing():
                self._narrow(in_place)

    def _move_into_place(self, storage: PagedStorage) -> None:
        if not storage.is_out_of_reach() or storage.last_deferred() is not None or storage.backing.window:
            return
        self._keep_room(arriving=storage)
        if not self._find_room_in_place(storage.backing):
            return
        values = self._copier.copy_out(storage, 0, storage.nbytes)
        self._free(storage.backing, storage.blocks)
        storage.move_to_ordinary(values)
        self.in_place[private.CPU].add(storage)

    def _free(self, backing: Backing, blocks: list[Block]) -> None:
        super()._free(backing, blocks)
        if self.in_place[private.CPU].has_everything:
            self.ram.host.close()  # What is in place grows with no lock, so a pool could not give way to it.

    def _move_to_blocks(self, storage: PagedStorage) -> None:
        """Writes in place are not seen, so the bytes are compared: a read, to spare the disk a write."""
        region, ordinary = storage.backing.source, storage.ordinary
        assert ordinary is not None
        # A window has given out an address, which another lead would make wrong.
        if region is not None and storage.backing.window is None and self._is_unchanged(storage, region):
            self.shared.remove(private.storage_id(ordinary))
            self._cut_over(storage, region)
        else:
            storage.backing.source = None
            super()._move_to_blocks(storage)

    def _is_unchanged(self, storage: PagedStorage, region: SourceRegion) -> bool:
        assert storage.ordinary is not None
        address, source = storage.ordinary.data_ptr(), region.source
        if source.nbytes == storage.nbytes and not (address - region.lead) % ALIGNMENT:
            self.ram.transfers.bytes_read += source.stored_bytes
            with contextlib.suppress(TorchspillError):  # If the file has changed, the values are still here.
                return source.matches(address)
        return False

    def begin_pass(self, kind: Hashable, trains: bool, *, behind: bool = False) -> None:
        if self.in_place[private.CPU].promised:
            self._keep_room()  # Some may have died.
        super().begin_pass(kind, trains, behind=behind)
