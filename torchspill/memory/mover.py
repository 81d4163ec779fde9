"""Moves blocks between memory and disk, and never lets memory pass its limit.

Only the thread that holds the pager's lock changes a block. The I/O threads copy bytes and nothing else;
what they have finished takes effect when it is *settled*.
"""

import time
from typing import cast

from torchspill import _libc
from torchspill.errors import BudgetError, SpillError, TorchspillError
from torchspill.memory.containers import BaseSTContainer, HeapSTContainer, QueueSTContainer
from torchspill.memory.forecast import Forecast, UsesOfBlocks
from torchspill.memory.planner import slack_bytes
from torchspill.memory.stateful.storage import Backing, Block
from torchspill.memory.tiers.disk import DiskRegion, DiskTier
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.transfers import Transfers


class Mover:
    """A block is in exactly one of: pinned, the container of victims, leaving, or out of memory."""

    def __init__(self, host: HostTier, disk: DiskTier, forecast: Forecast, limit: int, eviction: str) -> None:
        self.host = host
        self.disk = disk
        self.limit = limit
        # Managed bytes in ordinary memory, which cannot be evicted. Blocks give way to them.
        self.held_elsewhere = 0
        self.transfers = Transfers()
        self._forecast = forecast
        self._use_heap = eviction == "heap"
        self._victims: BaseSTContainer = QueueSTContainer({}, 0, host.name)
        self._in_memory: dict[Block, None] = {}  # Least recently used first.
        self._leaving: dict[Block, None] = {}  # Evicted, once their transfers are settled.
        self._leaving_bytes = 0
        self._writes_failing = False

    @property
    def made_room_for(self) -> int:
        return min(self.held_elsewhere, self.limit // 2)

    # --- The order of eviction ---

    def reorder(self) -> None:
        """The queue serves while there is no schedule to follow."""
        schedule = self._forecast.schedule
        if self._use_heap and schedule is not None and self._forecast.following:
            self._victims = HeapSTContainer(UsesOfBlocks(schedule), 2 * len(schedule), self.host.name)
        else:
            self._victims = QueueSTContainer({}, 0, self.host.name)
        for block in self._in_memory:
            self._offer(block)

    def rekey(self, jumped: range) -> None:
        """The next uses of the blocks in steps that were jumped over have changed."""
        if isinstance(self._victims, HeapSTContainer):
            if len(jumped) > len(self._in_memory):
                self.reorder()
                return
            for position in jumped:
                for block in self._forecast.blocks_at(position):
                    if block in self._in_memory:
                        self._offer(block)

    def mark_used(self, block: Block) -> None:
        del self._in_memory[block]
        self._in_memory[block] = None
        self._offer(block)

    def _offer(self, block: Block) -> None:
        if not block.pins and block not in self._leaving:
            self._victims.push(block, self._forecast.position)

    # --- In ---

    def keep(self, block: Block) -> None:
        """Calls off the eviction of a block that is wanted after all."""
        if block in self._leaving:
            del self._leaving[block]
            self._leaving_bytes -= block.size

    def fetch(self, block: Block, *, read: bool) -> None:
        """Makes room, and starts the read. ``settle`` waits for it."""
        self._make_room(block, wait=True)
        self._admit(block, read)

    def prefetch(self) -> None:
        """Starts the reads that the plan wants by now, as far as there is room without waiting."""
        for block in self._forecast.upcoming():
            if block in self._leaving:
                self.keep(block)
                self._offer(block)
            elif block.tier == self.disk.name and not block.backing.exposed:
                if self._writes_failing or not self._make_room(block, wait=False):
                    return
                self._admit(block, read=True)
                self._offer(block)

    def _admit(self, block: Block, read: bool) -> None:
        backing = block.backing
        if self._can_reuse_pooled(block):
            backing.memory = self.host.take_pooled(block.size)
            if read and not block.stored:
                backing.memory.clear()
        else:
            backing.memory = backing.memory or self.host.reserve(backing.padded_bytes)
            backing.memory.commit(block.start, block.size)
        if read and block.stored:
            assert backing.disk is not None
            target = backing.memory.buffer(block.start, block.size)
            block.transfer = self.transfers.read(backing.disk, block.start, target, block)
        backing.blocks_in_memory += 1
        self._in_memory[block] = None
        block.place(self.host.name)

    def _can_reuse_pooled(self, block: Block) -> bool:
        return block.size == block.backing.padded_bytes and self.host.has_pooled(block.size)

    def _make_room(self, block: Block, *, wait: bool) -> bool:
        plan = self._forecast.plan
        slack = slack_bytes(self.limit)
        # Evicting a little more to keep a pool pays only where there is traffic anyway.
        pool_allowed = slack if plan is not None and plan.spills and not self._writes_failing else 0
        target = self.limit - self.made_room_for
        while True:
            short = self.host.used_bytes - target + (0 if self._can_reuse_pooled(block) else block.size)
            if short <= 0:
                return True
            pooled = self.host.pooled_bytes
            if pooled > pool_allowed:
                self.host.release_oldest_pooled()
                continue
            # Once one victim has to be waited for, more are sent after it, for the next time.
            if self._leaving_bytes < short + slack:
                optional = not wait or self._leaving_bytes + pooled >= short
                if self._evict_one(spare_needed_soon=optional):
                    continue
            if pooled >= short or (pooled and not self._leaving):
                self.host.release_oldest_pooled()
            elif not wait:
                return False
            elif self._leaving:
                self.settle(next(iter(self._leaving)))
            elif target < self.limit:
                target = self.limit
            else:
                # Only an interrupt in the middle of the bookkeeping can have lost a victim.
                self.reorder()
                if self._victims.empty():
                    raise BudgetError(f"No room for the {block.backing.label}: all of the budget is pinned.")

    # --- Out ---

    def _evict_one(self, spare_needed_soon: bool) -> bool:
        victim = self._next_victim()
        if victim is None:
            return False
        if spare_needed_soon and self._forecast.is_needed_soon(victim):
            self._offer(victim)
            return False
        try:
            self.evict(victim)
        except TorchspillError:
            self._offer(victim)
            if spare_needed_soon:
                return False
            if not self._writes_failing:
                self._writes_failing = True
                return True  # Look again, for a clean victim.
            raise
        return True

    def _next_victim(self) -> Block | None:
        if self._writes_failing:
            for block in self._in_memory:
                if not (block.pins or block.dirty or block.transfer):
                    self._victims.discard(block)
                    return block
        return cast(Block | None, self._victims.pop())

    def evict(self, block: Block) -> None:
        """Frees the block's memory now if it is clean, else when its write is settled."""
        self.write_back(block)
        if block.transfer is None:
            self.release(block)
        elif block not in self._leaving:
            self._leaving[block] = None
            self._leaving_bytes += block.size

    def write_back(self, block: Block) -> None:
        if block.dirty:
            self.settle(block)
            memory, disk = block.backing.memory, self.disk_region(block.backing)
            assert memory is not None
            block.transfer = self.transfers.write(
                disk, block.start, memory.buffer(block.start, block.size), block
            )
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
        self.disk_region(backing).write_unaligned(backing.lead, values)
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
        assert backing.memory is not None
        self.keep(block)
        self._victims.discard(block)
        del self._in_memory[block]
        if block.stored:
            block.place(self.disk.name)
        else:
            block.set_null()
        if block.size == backing.padded_bytes:
            self.host.pool(backing.memory)
        else:
            backing.memory.release(block.start, block.size)
        backing.blocks_in_memory -= 1
        if not backing.blocks_in_memory:
            backing.memory = None

    def free(self, backing: Backing, blocks: list[Block]) -> None:
        """Drops the values of a storage, wherever they are."""
        for block in blocks:
            if block.transfer is not None:
                block.transfer.cancel()
                block.transfer = None
            block.stored = block.dirty = False
            if block in self._in_memory:
                self.release(block)
            block.set_null()
        backing.disk = None

    # --- Transfers ---

    def settle(self, block: Block) -> None:
        """Waits for the block's transfer, if it has one. A failure is raised here, on the calling thread."""
        error = self._settle(block)
        if error is None:
            return
        # Others will have failed for the same reason, and one error says it.
        for other in list(self._in_memory):
            self._settle(other)
        if isinstance(error, TorchspillError):
            raise error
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
                self.keep(block)
                self._offer(block)
        block.transfer = None
        if block in self._leaving or (transfer.error is not None and not transfer.is_write):
            self.release(block)
        return transfer.error

    def settle_all(self) -> None:
        for block in list(self._in_memory):
            self.settle(block)

    def settle_finished(self) -> None:
        while (transfer := self.transfers.next_finished()) is not None:
            block = cast(Block, transfer.subject)
            if block.transfer is transfer:
                self.settle(block)

    def copy_out(self, block: Block, start: int, stop: int, address: int) -> None:
        """Copies bytes ``start`` to ``stop`` of the storage from wherever the block is, without moving it."""
        backing, target = block.backing, _libc.buffer_at(address, stop - start)
        if block.transfer is not None and not block.transfer.is_write:
            self.settle(block)
        if block in self._in_memory:
            assert backing.memory is not None
            backing.memory.read(backing.lead + start, target)
        elif block.stored:
            assert backing.disk is not None
            began = time.perf_counter()
            backing.disk.read_unaligned(backing.lead + start, target)
            self.transfers.stall_seconds += time.perf_counter() - began
            self.transfers.bytes_read += stop - start
        else:
            target[:] = bytes(stop - start)

    def close(self) -> None:
        self.transfers.close()
        self.host.close()
        self.disk.close()
