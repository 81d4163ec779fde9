"""Shows a storage's values to savers, which read raw host memory, without taking any of the budget."""

import gc
import weakref

from torch import UntypedStorage

from torchspill import _torch_private as private
from torchspill.memory.copier import Copier
from torchspill.memory.gpu_mover import frames_of
from torchspill.memory.mover import Mover
from torchspill.memory.pins import Pins
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.blocks import Backing, Block
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.window import Window


class Exposure:
    """Callers hold the pager's lock, and have run the storage's deferred ops."""

    def __init__(self, mover: Mover, pins: Pins, copier: Copier, ledger: Ledger) -> None:
        self._ledger = ledger
        self._mover = mover
        self._pins = pins
        self._copier = copier
        self._shown: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        # Savers find ties by address, so even a stale copy is kept, or the next could take its place.
        self._host_copies: dict[Backing, UntypedStorage] = {}

    def window(self, storage: PagedStorage) -> UntypedStorage:
        """A CPU storage, even of a tensor on a GPU. It raises if the disk has no room."""
        if storage.backing.exposed and storage.backing in self._host_copies:
            return self._host_copies[storage.backing]
        backing = storage.backing
        self._host_copies.pop(backing, None)
        if backing.window is None or backing.window.memory.nbytes != backing.padded_bytes:
            backing.window = self._new_window(storage)
        if backing.is_lent:
            self._lend(storage, backing.window)
        else:
            self._map(storage, backing.window)
        self._shown.add(storage)
        return storage.window_storage()

    def _new_window(self, storage: PagedStorage) -> Window:
        """While everything fits, the window is the blocks' own memory, so that saving costs no traffic."""
        backing = storage.backing
        if storage.on_gpu or self._ledger.total(self._mover.disk.name):
            return Window.of_size(backing.padded_bytes)
        backing.memory = backing.memory or self._mover.host.reserve(backing.padded_bytes)
        return Window(backing.memory)

    def _lend(self, storage: PagedStorage, window: Window) -> None:
        """From here on, the mover shows the file in the place of each block that it evicts."""
        mover = self._mover
        for block in storage.blocks:
            mover.settle(block)
            mover.check_on_disk(block)
        storage.backing.exposed = True
        window.memory.show_to_forks(True)
        for block in storage.blocks:
            block.dirty |= block in mover.residents
        for block in storage.blocks:
            if block.is_null():
                self._fill_with_zeros(block)
            elif block.tier == mover.disk.name:
                window.show(mover.disk_region(storage.backing), block.start, block.size)

    def _map(self, storage: PagedStorage, window: Window) -> None:
        mover = self._mover
        for frame in frames_of(storage.blocks):
            assert self._pins.gpu is not None
            self._pins.gpu.evict(frame)
        for block in storage.blocks:
            if block.is_null():
                self._fill_with_zeros(block)
            if block.tier != mover.disk.name:
                block.dirty |= not block.stored and block.transfer is None
                mover.evict(block)
        for block in storage.blocks:
            mover.settle(block)
            mover.check_on_disk(block)
        storage.backing.exposed = True
        window.show(mover.disk_region(storage.backing), 0, storage.backing.padded_bytes)

    def _fill_with_zeros(self, block: Block) -> None:
        self._mover.fetch(block, read=True)
        self._mover.residents.mark_used(block)
        block.dirty = True

    def host_copy(self, storage: PagedStorage) -> UntypedStorage:
        """For a storage on a GPU, in place of a window. It is current while the backing is ``exposed``."""
        copy = UntypedStorage(storage.nbytes, device=private.CPU)
        for block, first, last in storage.parts(0, storage.nbytes):
            if block.frame is not None and block in block.frame.filled:
                copy[first:last].copy_(self._copier.copy_out(storage, first, last))
            else:
                self._mover.copy_out(block, first, last, copy.data_ptr() + first)
        storage.backing.exposed = True
        self._host_copies[storage.backing] = copy
        return copy

    def forget(self, backing: Backing) -> None:
        """Its blocks are about to be freed."""
        self._host_copies.pop(backing, None)
        backing.exposed = False
        if backing.window is not None:
            backing.window.hide_all()
            backing.window = backing.window if backing.alive else None

    def end(self) -> None:
        """For when the savers are done."""
        if any(storage.held_window() is not None for storage in self._shown):
            gc.collect()  # torch.save leaves its storages in a cycle, and they keep the values outside.
        for storage in self._shown:
            if storage.backing.window is not None and storage.held_window() is None:
                storage.backing.window.memory.show_to_forks(False)
        self._shown.clear()
        self._host_copies.clear()
