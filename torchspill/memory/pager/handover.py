"""Copies a storage's values between the CPU and a GPU by way of the host alone.

A GPU's blocks live in pinned RAM and on disk, so nothing has to cross the link until a kernel wants it. And a
block that is on disk need not be read: both storages can have the same copy.
"""

from torchspill.memory.pager.gpu import GpuCache, frames_of
from torchspill.memory.pager.leases import Leases
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.schedule.schedule import HAND_OVER
from torchspill.memory.stateful.blocks import Block, Mode
from torchspill.memory.stateful.storage import PagedStorage


class Handover:
    """Callers hold the pager's lock. Both storages are in blocks, of one size, and out of anyone's reach."""

    def __init__(self, ram: RamCache, gpu: GpuCache, leases: Leases) -> None:
        self._ram = ram
        self._gpu = gpu
        self._leases = leases

    def start(self, source: PagedStorage) -> None:
        """Starts to download what only the GPU has."""
        for frame in frames_of(source.blocks):
            self._gpu.write_back(frame)

    def run(self, source: PagedStorage, target: PagedStorage, *, is_last_use: bool) -> None:
        """The target has been cleared. After an error, it can be cleared and tried again."""
        ram = self._ram
        modes = dict.fromkeys(source.blocks, Mode.READ) | dict.fromkeys(target.blocks, Mode.OVERWRITE)
        self._leases.observe(HAND_OVER, modes)
        ram.prefetch()
        self.start(source)
        lines_up = (source.backing.lead, source.backing.grain) == (target.backing.lead, target.backing.grain)
        if is_last_use and lines_up and len(source.blocks) == 1 and len(source.blocks[0].pieces) == 1:
            self._move_memory(source.blocks[0], target.blocks[0])
            return
        if lines_up:
            # Otherwise each would push the other out of RAM, and the same bytes would be written twice.
            for block in source.blocks if 2 * source.nbytes > ram.target else ():
                if block.is_in_ram:
                    ram.evict(block)
                    ram.settle(block)
        for index, block in enumerate(target.blocks):
            if not lines_up or source.blocks[index].is_in_ram:
                self._copy_through_ram(source, block)
            if lines_up:
                self._share_copy(source, source.blocks[index], block)

    def _move_memory(self, source: Block, target: Block) -> None:
        """So an update on the CPU runs in the pinned memory that the link uses."""
        self._ram.residents.keep(source)
        self._ram.residents.offer(source)
        self._ram.settle(source)
        source.copies.synchronize()
        self._gpu.free([source])
        self._ram.take_memory(target, source)

    def _copy_through_ram(self, source: PagedStorage, target: Block) -> None:
        ram, is_filled = self._ram, False
        held = [block for block in source.blocks_over(*target.byte_range) if block.is_in_ram]
        for block in (*held, target):
            ram.pin(block)
        try:
            ram.fetch(target, read=False)
            target.copies.synchronize()
            for start, address, nbytes in target.host_ranges():
                for block, first, last in source.parts(start, start + nbytes):
                    ram.copy_out(block, first, last, address + first - start)
            is_filled = True
        finally:
            ram.unpin(target, Mode.OVERWRITE, is_garbage=not is_filled)
            for block in held:
                ram.unpin(block, Mode.READ, is_garbage=False)

    def _share_copy(self, storage: PagedStorage, source: Block, target: Block) -> None:
        """The storage gives up its part of the spill file, so that nothing writes there again."""
        is_being_written = source.transfer is not None and source.transfer.is_write
        if source.copy is None or source.dirty or is_being_written or target.transfer is not None:
            return
        if source.copy.region is storage.backing.disk:
            for block in storage.blocks:
                self._ram.settle(block)
            storage.backing.unmap()
            storage.backing.disk = None
        target.copy, target.dirty = source.copy, False
        if not target.is_in_ram:
            target.place(self._ram.disk.name)
