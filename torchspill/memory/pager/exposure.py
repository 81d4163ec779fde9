"""Shows a storage's values to savers, which read raw host memory, without taking any of the budget."""

import gc
import weakref

from torch import UntypedStorage

from torchspill import _torch as private
from torchspill.memory.paged.storage import PagedStorage, lead_of
from torchspill.memory.pager.copier import Copier, copy_bytes
from torchspill.memory.pager.gpu_mover import frames_of
from torchspill.memory.pager.mover import Mover
from torchspill.memory.pager.pins import Pins
from torchspill.memory.stateful.blocks import Backing
from torchspill.memory.tiers.window import Window


class Exposure:
    """Callers hold the pager's lock, and have run the storage's deferred ops."""

    def __init__(self, mover: Mover, pins: Pins, copier: Copier) -> None:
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
        mover = self._mover
        for frame in frames_of(storage.blocks):
            assert self._pins.gpu is not None
            self._pins.gpu.evict(frame)
        for block in storage.blocks:
            mover.check_on_disk(block)
        for block in storage.blocks:
            if block.tier != mover.disk.name:
                if block.is_null():
                    mover.fetch(block, read=True)
                    mover.residents.mark_used(block)
                block.dirty |= not block.stored and block.transfer is None
                mover.evict(block)
        for block in storage.blocks:
            mover.settle(block)
        _window_of(backing).show(mover.disk_region(backing))
        return self._give_out(storage)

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
        storage.backing.exposed = True
        self._shown.add(storage)
        return storage.window_storage()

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
