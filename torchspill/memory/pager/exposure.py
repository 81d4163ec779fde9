"""Shows a storage's values to savers and kernels, as raw host memory, without taking any of the budget."""

import gc
import weakref

from torch import UntypedStorage

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._sizes import round_up
from torchspill.errors import TorchspillError
from torchspill.memory.pager.copier import Copier
from torchspill.memory.pager.gpu import frames_of
from torchspill.memory.pager.leases import Leases
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.stateful.blocks import Backing, Place
from torchspill.memory.stateful.storage import PagedStorage, lead_of
from torchspill.memory.tiers.host import copy_bytes
from torchspill.memory.tiers.window import Window


class Exposure:
    """Callers hold the pager's lock, and have run the storage's deferred ops."""

    def __init__(self, ram: RamCache, leases: Leases, copier: Copier) -> None:
        self._ram = ram
        self._leases = leases
        self._copier = copier
        self._shown: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        # Savers find ties by address, so even a stale copy is kept, or the next could take its place.
        self._host_copies: dict[Backing, UntypedStorage] = {}

    def window(self, storage: PagedStorage) -> UntypedStorage:
        """A CPU storage, even of a tensor on a GPU. It raises if the disk has no room."""
        if storage.place is Place.MAPPED and storage.backing in self._host_copies:
            return self._host_copies[storage.backing]
        backing = storage.backing
        self._host_copies.pop(backing, None)
        ram = self._ram
        for frame in frames_of(storage.blocks):
            assert self._leases.gpu is not None
            self._leases.gpu.evict(frame)
        for block in storage.blocks:
            ram.check_on_disk(block)
        for block in storage.blocks:
            is_in_the_spill_file = block.copy is not None and block.copy == ram.spill_copy(block)
            if not (block.is_in_ram or is_in_the_spill_file):
                ram.fetch(block, read=True)
                ram.residents.mark_used(block)
            if block.is_in_ram:
                block.dirty |= not (is_in_the_spill_file or (block.transfer and block.transfer.is_write))
                ram.evict(block)
        for block in storage.blocks:
            ram.settle(block)
        _window_of(backing).show(ram.disk_region(backing))
        storage.map()
        return self._give_out(storage)

    def flush(self, storage: PagedStorage) -> None:
        """Leaves nothing of its window in memory. A write that has failed is known only now."""
        if (window := storage.backing.window) is not None and window.region is not None:
            window.drop_pages()
            window.region.file.drop_cache()

    def window_in_place(self, storage: PagedStorage) -> UntypedStorage:
        """Makes the window the storage's ordinary memory, so that its address outlives a move into blocks."""
        assert storage.ordinary is not None
        backing = storage.backing
        if not storage.lives_in_its_window():
            backing.lead = lead_of(storage.ordinary.data_ptr(), storage.device)
            window = _window_of(backing)
            copy_bytes(window.address + backing.lead, storage.ordinary.data_ptr(), storage.nbytes)
            storage.ordinary = private.storage_at(window.address + backing.lead, storage.nbytes, window)
        return self._give_out(storage)

    def _give_out(self, storage: PagedStorage) -> UntypedStorage:
        self._shown.add(storage)
        return storage.window_storage()

    def host_copy(self, storage: PagedStorage) -> UntypedStorage:
        """For a storage on a GPU, in place of a window. It is current while the storage is MAPPED."""
        copy = UntypedStorage(storage.nbytes, device=private.CPU)
        for block, first, last in storage.parts(0, storage.nbytes):
            if block.frame is not None and block in block.frame.filled:
                copy[first:last].copy_(self._copier.copy_out(storage, first, last))
            else:
                self._ram.copy_out(block, first, last, copy.data_ptr() + first)
        storage.map()
        self._host_copies[storage.backing] = copy
        return copy

    def snapshot(self, storage: PagedStorage) -> UntypedStorage:
        """Of a storage that stays in place on a GPU: a copy on disk or, if that is full, in RAM."""
        assert storage.ordinary is not None and storage.reals is not None
        backing, nbytes = storage.backing, storage.nbytes
        if backing in self._host_copies and storage.is_as_shown:
            return self._host_copies[backing]
        try:
            copy = self._written_to_disk(storage.ordinary, backing)
        except TorchspillError:
            copy = self._host_copies.get(backing) or UntypedStorage(nbytes, device=private.CPU)
            copy.copy_(storage.ordinary)
        storage.reals.clear()  # So that the next op is noticed.
        storage.is_as_shown, self._host_copies[backing] = not storage.is_aliased(), copy
        return copy

    def _written_to_disk(self, values: UntypedStorage, backing: Backing) -> UntypedStorage:
        """Over the last such copy, so that it keeps its address and its identity."""
        copy, nbytes, step = self._host_copies.get(backing), values.nbytes(), self._ram.block_bytes
        if copy is not None and not hasattr(copy, "owner"):
            return copy.copy_(values)
        window = Window(round_up(nbytes, PAGE)) if copy is None else copy.owner
        region = window.region or self._ram.disk.reserve(window.nbytes)
        staging = self._ram.host.reserve(min(step, window.nbytes))
        for start in range(0, nbytes, step):
            part = values[start : min(start + step, nbytes)]
            private.storage_at(staging.address, part.nbytes()).copy_(part)
            region.write(start, staging.buffer(0, round_up(part.nbytes(), PAGE)))
        self._ram.transfers.bytes_written += window.nbytes
        window.show(region)
        return private.storage_at(window.address, nbytes, window) if copy is None else copy

    def forget(self, backing: Backing) -> None:
        """Its blocks are about to be freed."""
        self._host_copies.pop(backing, None)
        backing.unmap()
        if not backing.alive:
            backing.window = None
        elif backing.window is not None and backing.window.region is not None:
            backing.window.clear()

    def end(self) -> None:
        """For when the savers are done."""
        if any(storage.ordinary is None and storage.held_window() is not None for storage in self._shown):
            gc.collect()  # torch.save leaves its storages in a cycle, and they keep the values on disk.
        self._shown.clear()
        self._host_copies.clear()


def _window_of(backing: Backing) -> Window:
    if backing.window is None or backing.window.nbytes != backing.padded_bytes:
        backing.window = Window(backing.padded_bytes)
    return backing.window
