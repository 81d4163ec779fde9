"""Moves blocks between memory and disk, and never lets memory pass its limit.

Only the thread that holds the pager's lock changes a block. The I/O threads copy bytes and nothing else;
what they have finished takes effect when it is *settled*.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import cast

from torchspill import _libc
from torchspill.errors import BudgetError, SpillError, TorchspillError
from torchspill.memory.pager.cache import Cache
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.schedule.planner import slack_bytes
from torchspill.memory.stateful import TensorState
from torchspill.memory.stateful.blocks import NO_COPIES, Backing, Block, FileCopy, Mode, Place
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.checksums import ChangedBytesError
from torchspill.memory.tiers.disk import DiskRegion, DiskTier
from torchspill.memory.tiers.host import HostRegion, HostTier, copy_bytes
from torchspill.memory.tiers.pinned import PinnedPool
from torchspill.memory.tiers.transfers import Transfer, Transfers


class RamCache(Cache[Block, Block | None]):
    """Host memory holds blocks for the CPU in their storage's region, and those for a GPU in ``pinned``."""

    _FREEING_WAITS = True

    def __init__(
        self, disk: DiskTier, forecast: Forecast, limit: int, block_bytes: int, eviction: str
    ) -> None:
        self.host = HostTier(block_bytes)
        super().__init__(self.host.name, forecast, eviction)
        self.disk = disk
        self.limit = limit
        self.block_bytes = block_bytes
        self.pinned_bytes = 0
        self.transfers = Transfers(block_bytes)
        self.pinned: PinnedPool | None = None
        self.has_sources = False

    @property
    def capacity(self) -> int:
        return self.limit

    # --- Pinning ---

    def pin(self, block: Block) -> bool:
        """Whether it is in memory. If not, it stays once it has been fetched."""
        block.pins += 1
        if block.pins == 1:
            self.pinned_bytes += block.size
            if block.is_in_ram:
                if self.residents.leaving:
                    self.residents.keep(block)
                block.enter(TensorState.COMPUTE)
                return True
        block.backing.unmap()
        return block.is_in_ram

    def unpin(self, block: Block, mode: Mode, *, is_garbage: bool) -> None:
        """It cannot fail. One that ``is_garbage`` was neither read nor, after all, written."""
        block.pins -= 1
        if not block.pins:
            self.pinned_bytes -= block.size
        if mode is not Mode.READ:
            block.backing.norms = None
        if not block.is_in_ram:
            if not block.is_null():
                block.enter(TensorState.HOLD)
        elif is_garbage:
            self.release(block)
        else:
            if mode is not Mode.READ:
                block.dirty = True
            if not block.pins:
                block.enter(TensorState.HOLD)
                self.residents.mark_used(block)
                if block.dirty and self.outlook.should_write_back(block):
                    self.write_back_early(block)

    # --- In ---

    def fetch(self, block: Block, *, read: bool) -> None:
        """Makes room, and starts the read. ``settle`` waits for it."""
        for target in (self.target, self.limit):
            if self._make_room(block, target, wait=True):
                break
        else:
            # Only an interrupt in the middle of the bookkeeping can have lost a victim.
            self.residents.reorder()
            if not self._make_room(block, self.limit, wait=True):
                raise BudgetError(f"No room for the {block.backing.label}: all of the budget is pinned.")
        self._admit(block, read)

    def prefetch(self) -> None:
        """Starts the reads that the plan wants by now, as far as there is room without waiting."""
        if self.disk.used_bytes or self.has_sources:
            self.outlook.look_ahead(self._prefetch_blocks)
            self.transfers.send_reads()

    def _prefetch_blocks(self, _: PagedStorage, blocks: list[Block]) -> bool:
        return all(_is_on_gpu(block) or self._prefetch(block) for block in blocks)

    def _prefetch(self, block: Block) -> bool:
        if block in self.residents.leaving:
            self.residents.keep(block)
            self.residents.offer(block)
        elif not block.is_in_ram and block.copy is not None and block.backing.place is not Place.MAPPED:
            if self._writes_failing or not self._make_room(block, self.target, wait=False):
                return False
            self._admit(block, read=True)
            self.residents.offer(block)
        return True

    def stage(self, block: Block) -> None:
        """Brings a block's values into memory, for an upload that starts before anything else moves."""
        self.residents.keep(block)
        if not block.is_in_ram:
            self.fetch(block, read=True)
        self.residents.offer(block)
        if _is_being_read(block):
            self.settle(block)

    def stage_if_ready(self, block: Block) -> bool:
        """Like ``stage``, but it only starts what it would have to wait for."""
        if self._prefetch(block) and _is_being_read(block) and cast(Transfer, block.transfer).done:
            self.settle(block)
        return block.is_in_ram and not _is_being_read(block)

    def _admit(self, block: Block, read: bool) -> None:
        backing = block.backing
        if backing.on_gpu:
            assert self.pinned is not None
            block.pieces, block.copies = self.pinned.take(block.size)
            if read and block.copy is None:
                block.copies.synchronize()
                for piece in block.pieces:
                    ctypes.memset(piece.address, 0, piece.nbytes)
        elif self._can_reuse_pooled(block):
            if block.size == backing.padded_bytes:
                backing.memory = self.host.take_pooled(block.size)
            else:
                self.host.commit_from_pool(self._region_of(backing), block.start, block.size)
            if read and block.copy is None:
                self._region_of(backing).clear(block.start, block.size)
        else:
            self._region_of(backing).commit(block.start, block.size)
        if read and block.copy is not None:
            self._start("read", block, block.copy)
        self._enter(block)

    def _region_of(self, backing: Backing) -> HostRegion:
        if not isinstance(backing.memory, HostRegion):
            backing.memory = self.host.reserve(backing.padded_bytes, backing.grain)
        return backing.memory

    def take_memory(self, block: Block, source: Block) -> None:
        """Gives a block the one pinned piece of another, whose values go with it. No copy is using that."""
        block.pieces, source.pieces = source.pieces, []
        block.backing.memory = None if block.backing.on_gpu else block.pieces[0]
        self.drop(source)
        block.dirty = True
        self._enter(block)
        self.residents.offer(block)

    def _enter(self, block: Block) -> None:
        block.backing.blocks_in_memory += 1
        self.residents.add(block)
        block.is_in_ram = True
        block.place(self.host.name)

    def _can_reuse_pooled(self, block: Block) -> bool:
        return self.host.has_pooled(block.size, whole=block.size == block.backing.padded_bytes)

    # --- Out ---

    def make_room(self, nbytes: int) -> bool:
        return self._make_room(None, self.target - nbytes, wait=True)

    def _charge(self, nbytes: int) -> None:
        self.host.charge(nbytes)

    def _bytes_with(self, need: Block | None) -> int:
        if need is None:
            return self.host.used_bytes
        if self.pinned is not None and need.backing.on_gpu:
            growth = self.pinned.growth_for(need.size)
            return growth and self.host.used_bytes + growth
        return self.host.used_bytes + (0 if self._can_reuse_pooled(need) else need.size)

    def _release_unwanted(self, need: Block | None) -> bool:
        is_for_the_cpu = need is None or not need.backing.on_gpu
        if self.pinned is not None and is_for_the_cpu and self.pinned.release_an_empty_slab():
            return True
        # Evicting a little more to keep a pool pays only where there is traffic anyway.
        has_traffic = self.outlook.plan is not None and self.outlook.plan.spills and not self._writes_failing
        if self.host.pooled_bytes <= (slack_bytes(self.limit) if has_traffic else 0):
            return False
        self.host.release_oldest_pooled()
        return True

    def _idle_bytes(self) -> int:
        return self.host.pooled_bytes

    def _release_idle(self) -> None:
        self.host.release_oldest_pooled()

    def _is_needed_soon(self, unit: Block) -> bool:
        return self.outlook.is_needed_soon(unit) and not _is_on_gpu(unit)

    def _is_clean(self, unit: Block) -> bool:
        return not (unit.dirty or unit.transfer)

    def _start_leaving(self, unit: Block) -> None:
        self.evict(unit)

    def _finish_leaving(self, unit: Block) -> None:
        self.settle(unit)

    def evict(self, block: Block) -> None:
        """Frees the block's memory now if it is clean, else when its write is settled."""
        self.write_back(block)
        if block.transfer is None:
            self.release(block)
        else:
            self.residents.mark_leaving(block)

    def write_back(self, block: Block) -> None:
        if block.dirty:
            self.settle(block)
            self._start("write", block, self.spill_copy(block))
            block.dirty = False

    def write_back_early(self, block: Block) -> None:
        """Nothing depends on it yet, so a disk with no room is not yet an error."""
        if not self._writes_failing and block.transfer is None:
            try:
                self.write_back(block)
            except TorchspillError:
                return

    def store_directly(self, backing: Backing, blocks: list[Block], values: memoryview) -> None:
        """Fills new blocks on disk, for when memory has no room for even one."""
        self.disk_region(backing).write_unaligned(backing.lead, values, blocks[0].size)
        self.transfers.count(backing.label.cargo("write", backing.padded_bytes))
        for block in blocks:
            block.copy = self.spill_copy(block)
            block.place(self.disk.name)

    def spill_copy(self, block: Block) -> FileCopy:
        """Where it is written to."""
        return FileCopy(self.disk_region(block.backing), block.start)

    def disk_region(self, backing: Backing) -> DiskRegion:
        backing.disk = backing.disk or self.disk.reserve(backing.padded_bytes)
        return backing.disk

    def release(self, block: Block) -> None:
        """Takes a block out of memory as it is. It has no transfer."""
        backing = block.backing
        self.residents.remove(block)
        block.is_in_ram = False
        if block.copy is not None:
            block.place(self.disk.name)
        else:
            block.set_null()
        if not isinstance(backing.memory, HostRegion):
            assert self.pinned is not None
            self.pinned.give(block.pieces, block.copies)
            block.pieces, block.copies = [], NO_COPIES
        else:
            self.host.pool(backing.memory, block.start, block.size)
        backing.blocks_in_memory -= 1
        if not backing.blocks_in_memory:
            backing.memory = None

    def free(self, backing: Backing, blocks: list[Block]) -> None:
        """Drops the values of a storage, wherever they are."""
        for block in blocks:
            self.drop(block)
        backing.disk = None

    def drop(self, block: Block) -> None:
        if block.transfer is not None:
            block.transfer.cancel()
            block.transfer = None
        block.copy, block.dirty = None, False
        if block.is_in_ram:
            self.release(block)
        block.set_null()

    # --- Transfers ---

    def _start(self, verb: str, block: Block, copy: FileCopy) -> None:
        cargo = block.backing.label.cargo(verb, copy.region.stored_bytes_of(block.size))
        transfer = Transfer(cargo, *copy, block.buffers(), block, block.copies)
        self.transfers.start(transfer)
        block.transfer = transfer

    def settle(self, block: Block) -> None:
        """Waits for the block's transfer, if it has one. A failure is raised here, on the calling thread."""
        error = self._settle(block)
        if error is None:
            return
        # Others will have failed for the same reason, and one error says it.
        for other in list(self.residents):
            self._settle(other)
        if isinstance(error, TorchspillError):
            raise error
        if isinstance(error, ChangedBytesError):
            raise self._changed(block)
        raise SpillError(
            f"Moving the {block.backing.label} to or from {self.disk.folder} failed: {error!r}. "
            "The values are still where they were."
        ) from error

    def _settle(self, block: Block) -> BaseException | None:
        transfer = block.transfer
        if transfer is None:
            return None
        self.transfers.wait(transfer)
        if transfer.is_write:
            self._writes_failing = transfer.error is not None
            if transfer.error is None:
                block.copy = self.spill_copy(block)
            else:
                block.dirty = True
                self.residents.keep(block)
                self.residents.offer(block)
        block.transfer = None
        if block in self.residents.leaving or (transfer.error is not None and not transfer.is_write):
            self.release(block)
        return transfer.error

    def settle_all(self) -> None:
        for block in list(self.residents):
            self.settle(block)

    def settle_finished(self) -> None:
        self.transfers.send_overdue()
        while self.transfers.finished:
            transfer = self.transfers.finished.popleft()
            block = cast(Block, transfer.subject)
            if block.transfer is transfer:
                self.settle(block)

    def copy_out(self, block: Block, start: int, stop: int, address: int) -> None:
        """Copies bytes ``start`` to ``stop`` of the storage from wherever the block is, without moving it."""
        backing, target = block.backing, _libc.buffer_at(address, stop - start)
        if _is_being_read(block):
            self.settle(block)
        if block.is_in_ram:
            if block.copies.download is not None:
                block.copies.download.synchronize()
            for at, source, nbytes in block.host_ranges():
                first, last = max(at, start), min(at + nbytes, stop)
                if first < last:
                    copy_bytes(address + first - start, source + first - at, last - first)
        elif block.copy is not None:
            with self._reading_now(block, block.copy, stop - start) as (region, at):
                region.read_unaligned((at, block.size), at - block.start + backing.lead + start, target)
        else:
            target[:] = bytes(stop - start)

    def check_on_disk(self, block: Block) -> None:
        """For a block that is about to be read where no checksum can see."""
        if block.is_in_ram or block.copy is None:
            return
        region, at = block.copy
        if isinstance(region, DiskRegion) and region.has_checksum(at):
            with self._reading_now(block, block.copy, block.size):
                region.check(at, block.size)

    @contextlib.contextmanager
    def _reading_now(self, block: Block, copy: FileCopy, nbytes: int) -> Iterator[FileCopy]:
        history, is_checked = self.transfers.history, copy.region.has_checksum(copy.offset)
        cargo = block.backing.label.cargo(
            "read", block.size if is_checked else copy.region.stored_bytes_of(nbytes)
        )
        try:
            with history.stalled(cargo), history.transferring(cargo):
                yield copy
        except ChangedBytesError:
            raise self._changed(block) from None
        self.transfers.bytes_read += cargo.nbytes

    def _changed(self, block: Block) -> SpillError:
        return SpillError(
            f"The {block.backing.label} came back changed from the spill file in {self.disk.folder}, so its "
            "values are lost. The disk or the RAM may be failing: check them, or pass spill_dir= a folder "
            "on another disk, and start again from your last checkpoint."
        )

    def close(self) -> None:
        self.transfers.close()
        self.host.close()
        self.disk.close()


def _is_being_read(block: Block) -> bool:
    return block.transfer is not None and not block.transfer.is_write


def _is_on_gpu(block: Block) -> bool:
    return block.frame is not None and block in block.frame.filled
