"""Shows a storage's values to savers, which read raw host memory, without taking any of the budget."""

import gc
import weakref

from torch import UntypedStorage

from torchspill import _torch_private as private
from torchspill.memory.copier import Copier
from torchspill.memory.gpu_mover import frames_of
from torchspill.memory.mover import Mover
from torchspill.memory.pins import Pins
from torchspill.memory.stateful.blocks import Backing
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.window import Window


class Exposure:
    """Callers hold the pager's lock, and have run the storage's deferred ops."""

    def __init__(self, mover: Mover, pins: Pins, copier: Copier) -> None:
        self._mover = mover
        self._pins = pins
        self._copier = copier
        self._shown: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # Savers find ties by address, so even a stale copy is kept, or the next could take its place.
        self._host_copies: dict[Backing, UntypedStorage] = {}

    def window(self, storage: PagedStorage) -> UntypedStorage:
        """A CPU storage, even of a tensor on a GPU. It raises if the disk has no room."""
        if storage.backing.exposed and storage.backing in self._host_copies:
            return self._host_copies[storage.backing]
        self.forget(storage.backing)
        mover = self._mover
        for frame in frames_of(storage.blocks):
            assert self._pins.gpu is not None
            self._pins.gpu.evict(frame)
        for block in storage.blocks:
            if block.tier != mover.disk.name:
                if block.is_null():
                    mover.fetch(block, read=True)
                    mover.residents.mark_used(block)
                block.dirty |= not block.stored and block.transfer is None
                mover.evict(block)
        for block in storage.blocks:
            mover.settle(block)
        storage.backing.exposed = True
        storage.window = storage.window or Window(storage.backing.padded_bytes)
        storage.window.show(mover.disk_region(storage.backing))
        address = storage.window.address + storage.backing.lead
        # The same object each time, since that is how torch.save finds ties. Pickling for another process
        # moves it to shared memory.
        real = None if storage.window_storage is None else storage.window_storage()
        if real is None or real.data_ptr() != address:
            real = storage.real_storage(address, storage.nbytes, storage.window, private.CPU)
            storage.window_storage = weakref.ref(real)
        self._shown.add(real)
        return real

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
        self._host_copies.pop(backing, None)

    def end(self) -> None:
        """For when the savers are done."""
        if self._shown:
            gc.collect()  # torch.save leaves its storages in a cycle, and they keep the values on disk.
            self._shown.clear()
        self._host_copies.clear()
