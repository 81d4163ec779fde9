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
from torchspill.memory.pager.residents import Residents
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.schedule.planner import slack_bytes
from torchspill.memory.stateful.blocks import Backing, Block
from torchspill.memory.tiers.checksums import ChangedBytesError
from torchspill.memory.tiers.disk import DiskRegion, DiskTier
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.pinned import PinnedPool
from torchspill.memory.tiers.transfers import Transfer, Transfers


class Mover:
    """Host memory holds blocks for the CPU in their storage's region, and those for a GPU in ``pinned``."""

    def __init__(self, host: HostTier, disk: DiskTier, forecast: Forecast, limit: int, eviction: str) -> None:
        self.host = host
        self.disk = disk
        self.limit = limit
        # Managed bytes in ordinary memory, which cannot be evicted. Blocks give way to them.
        self.held_elsewhere = 0
        self.transfers = Transfers()
        self.pinned: PinnedPool | None = None
        self.outlook = forecast.new_outlook()
        self.residents: Residents[Block] = Residents(host.name, forecast, eviction)
        self._forecast = forecast
        self._writes_failing = False

    @property
    def made_room_for(self) -> int:
        return min(self.held_elsewhere, self.limit // 2)

    # --- In ---

    def fetch(self, block: Block, *, read: bool) -> None:
        """Makes room, and starts the read. ``settle`` waits for it."""
        self._make_room(block, wait=True)
        self._admit(block, read)

    def prefetch(self) -> None:
        """Starts the reads that the plan wants by now, as far as there is room without waiting."""
        for block in self._forecast.blocks_at(self.outlook.upcoming(), needing_values=True):
            if not (_is_on_gpu(block) or self._prefetch(block)):
                return

    def _prefetch(self, block: Block) -> bool:
        if block in self.residents.leaving:
            self.residents.keep(block)
            self.residents.offer(block)
        elif block.tier == self.disk.name and not block.backing.exposed:
            if self._writes_failing or not self._make_room(block, wait=False):
                return False
            self._admit(block, read=True)
            self.residents.offer(block)
        return True

    def stage(self, block: Block) -> None:
        """Brings a block's values into memory, for an upload that starts before anything else moves."""
        self.residents.keep(block)
        if block not in self.residents:
            self.fetch(block, read=True)
        self.residents.offer(block)
        if _is_being_read(block):
            self.settle(block)

    def stage_if_ready(self, block: Block) -> bool:
        """Like ``stage``, but it only starts what it would have to wait for."""
        if self._prefetch(block) and _is_being_read(block) and cast(Transfer, block.transfer).done:
            self.settle(block)
        return block in self.residents and not _is_being_read(block)

    def _admit(self, block: Block, read: bool) -> None:
        backing = block.backing
        if backing.on_gpu:
            assert self.pinned is not None
            block.pieces = self.pinned.take(block.size)
            for piece in block.pieces if read and not block.stored else ():
                ctypes.memset(piece.address, 0, piece.nbytes)
        elif self._can_reuse_pooled(block):
            backing.memory = self.host.take_pooled(block.size)
            if read and not block.stored:
                backing.memory.clear()
        else:
            backing.memory = backing.memory or self.host.reserve(backing.padded_bytes)
            backing.memory.commit(block.start, block.size)
        if read and block.stored:
            self._start("read", block)
        backing.blocks_in_memory += 1
        self.residents.add(block)
        block.place(self.host.name)

    def _can_reuse_pooled(self, block: Block) -> bool:
        return block.size == block.backing.padded_bytes and self.host.has_pooled(block.size)

    def _growth_for(self, block: Block) -> int:
        if self.pinned is not None and block.backing.on_gpu:
            return self.pinned.growth_for(block.size)
        return 0 if self._can_reuse_pooled(block) else block.size

    def _make_room(self, block: Block, *, wait: bool) -> bool:
        plan, on_gpu = self.outlook.plan, block.backing.on_gpu
        slack = slack_bytes(self.limit)
        # Evicting a little more to keep a pool pays only where there is traffic anyway.
        pool_allowed = slack if plan is not None and plan.spills and not self._writes_failing else 0
        target = self.limit - self.made_room_for
        while True:
            growth = self._growth_for(block)
            short = self.host.used_bytes - target + growth
            if short <= 0 or (on_gpu and not growth):
                return True
            if self.pinned is not None and not on_gpu and self.pinned.release_an_empty_slab():
                continue
            pooled = self.host.pooled_bytes
            if pooled > pool_allowed:
                self.host.release_oldest_pooled()
                continue
            # Once one victim has to be waited for, more are sent after it, for the next time.
            if self.residents.leaving_bytes < short + slack:
                optional = not wait or self.residents.leaving_bytes + pooled >= short
                if self._evict_one(spare_needed_soon=optional):
                    continue
            if pooled >= short or (pooled and not self.residents.leaving):
                self.host.release_oldest_pooled()
            elif not wait:
                return False
            elif self.residents.leaving:
                self.settle(next(iter(self.residents.leaving)))
            elif target < self.limit:
                target = self.limit
            else:
                # Only an interrupt in the middle of the bookkeeping can have lost a victim.
                self.residents.reorder()
                if self.residents.victims.empty():
                    raise BudgetError(f"No room for the {block.backing.label}: all of the budget is pinned.")

    # --- Out ---

    def _evict_one(self, spare_needed_soon: bool) -> bool:
        victim = self._next_victim()
        if victim is None:
            return False
        if spare_needed_soon and self.outlook.is_needed_soon(victim) and not _is_on_gpu(victim):
            self.residents.offer(victim)
            return False
        try:
            self.evict(victim)
        except TorchspillError:
            self.residents.offer(victim)
            if spare_needed_soon:
                return False
            if not self._writes_failing:
                self._writes_failing = True
                return True  # Look again, for a clean victim.
            raise
        return True

    def _next_victim(self) -> Block | None:
        if self._writes_failing:
            for block in self.residents:
                if not (block.pins or block.dirty or block.transfer):
                    self.residents.victims.discard(block)
                    return block
        return self.residents.next_victim()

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
            self._start("write", block)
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
        self.transfers.bytes_written += backing.padded_bytes
        for block in blocks:
            block.stored = True
            block.place(self.disk.name)

    def disk_region(self, backing: Backing) -> DiskRegion:
        backing.disk = backing.disk or self.disk.reserve(backing.padded_bytes)
        return backing.disk

    def release(self, block: Block) -> None:
        """Takes a block out of memory as it is. It has no transfer."""
        backing = block.backing
        self.residents.remove(block)
        if block.stored:
            block.place(self.disk.name)
        else:
            block.set_null()
        if backing.memory is None:
            assert self.pinned is not None
            self.pinned.give(block.pieces, block.last_copy)
            block.pieces, block.last_copy = [], None
        elif block.size == backing.padded_bytes:
            self.host.pool(backing.memory)
        else:
            backing.memory.release(block.start, block.size)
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
        block.stored = block.dirty = False
        if block in self.residents:
            self.release(block)
        block.set_null()

    # --- Transfers ---

    def _start(self, verb: str, block: Block) -> None:
        cargo, disk = block.backing.label.cargo(verb, block.size), self.disk_region(block.backing)
        block.transfer = self.transfers.start(
            cargo, disk, block.start, block.buffers(), block, block.last_copy
        )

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
                block.stored = True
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
        while (transfer := self.transfers.next_finished()) is not None:
            block = cast(Block, transfer.subject)
            if block.transfer is transfer:
                self.settle(block)

    def copy_out(self, block: Block, start: int, stop: int, address: int) -> None:
        """Copies bytes ``start`` to ``stop`` of the storage from wherever the block is, without moving it."""
        backing, target = block.backing, _libc.buffer_at(address, stop - start)
        if _is_being_read(block):
            self.settle(block)
        if block in self.residents:
            if block.last_copy is not None:
                block.last_copy.synchronize()
            for at, source, nbytes in block.host_ranges():
                first, last = max(at, start), min(at + nbytes, stop)
                if first < last:
                    ctypes.memmove(address + first - start, source + first - at, last - first)
        elif block.stored:
            with self._reading_now(block, stop - start) as disk:
                disk.read_unaligned((block.start, block.size), backing.lead + start, target)
        else:
            target[:] = bytes(stop - start)

    def check_on_disk(self, block: Block) -> None:
        """For a block that is about to be read where no checksum can see."""
        if block.tier == self.disk.name and self.disk_region(block.backing).has_checksum(block.start):
            with self._reading_now(block, block.size) as disk:
                disk.check(block.start, block.size)

    @contextlib.contextmanager
    def _reading_now(self, block: Block, nbytes: int) -> Iterator[DiskRegion]:
        disk, history = self.disk_region(block.backing), self.transfers.history
        cargo = block.backing.label.cargo("read", block.size if disk.has_checksum(block.start) else nbytes)
        try:
            with history.stalled(cargo), history.transferring(cargo):
                yield disk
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
