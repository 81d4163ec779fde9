"""The pager: a keeper that also gives values out, to savers and aliases, and gives tensors back.

It implements the protocol in paged/storage.py, whose note says where a storage's values can be.
"""

import weakref
from contextlib import suppress

from torch import UntypedStorage

from torchspill import _gpu
from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged.deferral import DeferredOp
from torchspill.memory.paged.norms import Norms
from torchspill.memory.paged.storage import PagedStorage, Span
from torchspill.memory.pager.keeper import Keeper
from torchspill.memory.stateful.blocks import Block, Mode


class Pager(Keeper):
    # --- Deferred ops ---

    def catch_up(self, storage: PagedStorage) -> None:
        """Runs the storage's deferred ops. If there is no room, then outside the budget, so saving works."""
        try:
            self.deferrals.catch_up([storage])
        except TorchspillError:
            self._adoption_failed = True
            self.deferrals.catch_up([storage], before_each=self._make_operands_ordinary)

    def catch_up_all(self) -> None:
        # Weakly, so that each gradient goes as soon as its update has run.
        for reference in [weakref.ref(storage) for storage in self.storages] if self.deferrals else ():
            if (storage := reference()) is not None:
                self.catch_up(storage)

    def _make_operands_ordinary(self, op: DeferredOp) -> None:
        for storage in op.storages():
            if storage.ordinary is None:
                self.make_ordinary(storage, self._copy_out(storage, 0, storage.nbytes))

    # --- Giving values out ---

    def read(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        self.deferrals.catch_up([storage])
        storage.check_alive()
        return _gpu.retry_out_of_memory(lambda: self._copier.read(storage, start, stop), self.relieve_gpu)

    def copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        self.catch_up(storage)
        if not self.closed:
            self._check_unmanaged()  # A saver makes one copy after another, with no op between.
        return self._copy_out(storage, start, stop)

    def _copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        storage.check_alive()
        return self._copier.copy_out(storage, start, stop)

    def share(self, storage: PagedStorage, *, on_disk: bool) -> UntypedStorage:
        storage.check_alive()
        self.catch_up(storage)
        storage.backing.norms = None
        self.tidy()
        if on_disk and not self._adoption_failed:
            with suppress(TorchspillError):  # On a full disk, the ordinary storage serves.
                self.page_if_unshared(storage)
        if storage.reals is not None:
            if not on_disk:
                self._leave_place(storage)  # It comes back by itself, once it has been looked at again.
            elif (window := self._window_in_place(storage)) is not None:
                return window
        for real in (storage.resident, storage.outside(), self.pins.loans.lent(storage)):
            if real is not None:
                return real
        if storage.is_pinned():
            # Someone is using this very memory, so the values cannot move.
            pin = self.pin("share", [Span(storage, 0, storage.nbytes, Mode.WRITE)])
            real = pin.storages[storage]
            self.unpin(pin, succeeded=True)
            return real
        if on_disk:
            try:
                return self._exposure.window(storage)
            except TorchspillError:
                self._adoption_failed = True  # A full disk must not stop the user from saving to another one.
            if storage.on_gpu:
                return self._exposure.host_copy(storage)
        self.make_ordinary(storage, self.copy_out(storage, 0, storage.nbytes))
        assert storage.ordinary is not None
        return storage.ordinary

    def _window_in_place(self, storage: PagedStorage) -> UntypedStorage | None:
        """None if an alias holds it where it is."""
        if not storage.lives_in_its_window():
            for activation in self.in_place.live_activations():
                if activation.owner is storage:
                    activation.hand_to(storage)
            self.allocator.note_freed(storage.nbytes)
        with self.in_place.taken_out(storage):
            if storage.lives_in_its_window() or not storage.is_aliased():
                return self._exposure.window_in_place(storage)
        return None

    def resizable(self, storage: PagedStorage) -> UntypedStorage:
        storage.addressed_by = None
        if storage.reals is not None:
            self._leave_place(storage)
        if storage.ordinary is not None and not (
            storage.ordinary.resizable() or storage.stays_shared or storage.is_aliased()
        ):
            self.shared.remove(private.storage_id(storage.ordinary))
            storage.ordinary = self._copier.copy_out(storage, 0, storage.nbytes)
            self._share(storage)
            if storage.backing.window is not None:
                storage.backing.window.clear()
        return self.share(storage, on_disk=False)

    def note_size(self, storage: PagedStorage) -> None:
        if storage.ordinary is not None and storage.nbytes != storage.ordinary.nbytes():
            storage.backing.nbytes = storage.ordinary.nbytes()
            if storage.reals is not None:
                self._leave_place(storage)
                self.page_if_unshared(storage)

    def make_ordinary(self, storage: PagedStorage, values: UntypedStorage) -> None:
        blocks, storage.blocks, storage.ordinary = storage.blocks, [], values
        self._free_beneath_a_saver(storage, blocks)
        self._share(storage)

    def _free_beneath_a_saver(self, storage: PagedStorage, blocks: list[Block]) -> None:
        """A window that is still held keeps its values, and is no longer the storage's."""
        backing = storage.backing
        if storage.held_window() is not None:
            backing.window = None
            storage.drop_window_storage()
        self._free(backing, blocks)

    # --- Closing ---

    def discard(self, storage: PagedStorage) -> None:
        self._free_beneath_a_saver(storage, storage.blocks)
        self.in_place.remove(storage)
        storage.backing.alive = False
        if (anchor := storage.anchor()) is not None:
            anchor.last = None
        storage.blocks, storage.ordinary = [], None

    def close(self) -> None:
        """Every storage has been made ordinary, or discarded."""
        self.tidy()
        self.in_place.end()
        for storage in self.in_place.live_storages():
            self.in_place.remove(storage)
        self.closed = True
        self.forecast.clear()
        self.norms = Norms()
        if self.gpu is not None:
            self.gpu.close()
        self.mover.close()
        self.allocator.close()
