"""The pager as tensors know it: it also gives values out, to savers and aliases, and gives tensors back."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, UntypedStorage

from torchspill import _gpu
from torchspill import _torch as private
from torchspill._sizes import MIB
from torchspill.errors import TorchspillError
from torchspill.memory.options import Options
from torchspill.memory.paged.deferral import Deferrals, DeferredOp
from torchspill.memory.paged.norms import Norms
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.pager.file_pager import FilePager
from torchspill.memory.pager.leases import Span
from torchspill.memory.stateful.blocks import Mode, Place
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.window import swept_throughout

# What a kernel may map between two sweeps.
_ROOM_FOR_WINDOWS = 64 * MIB


class Lender(FilePager):
    """Nothing gets a storage's values before the ops that were deferred on it have run."""

    def __init__(self, options: Options, disk: DiskTier, allocator: Allocator) -> None:
        self.deferrals = Deferrals()
        self.norms = Norms()
        # Of the ops that have run in windows, the one that needed most: its name, and those bytes.
        self.largest_op: tuple[str, int] = ("", 0)
        super().__init__(options, disk, allocator)

    # --- Deferred ops ---

    def begin_pass(self, kind: Hashable, trains: bool, *, behind: bool = False) -> None:
        self.deferrals.begin_round()
        super().begin_pass(kind, trains, behind=behind or bool(self.deferrals))

    def _norms_to_keep(self, storage: PagedStorage) -> list[Any] | None:
        return self.norms.after_write(storage)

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
        """Like ``copy_out``, but as a step of the schedule."""
        self.deferrals.catch_up([storage])
        storage.check_alive()
        self.before_use([(storage, start, stop, Mode.READ)])
        return _gpu.retry_out_of_memory(lambda: self._copier.read(storage, start, stop), self.relieve_gpu)

    def copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        """A copy of some bytes. It needs no room in the budget, so it works on a full disk."""
        self.catch_up(storage)
        if not self.closed:
            self._check_unmanaged()  # A saver makes one copy after another, with no op between.
        return self._copy_out(storage, start, stop)

    def _copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        storage.check_alive()
        return self._copier.copy_out(storage, start, stop)

    def share(self, storage: PagedStorage, *, on_disk: bool) -> UntypedStorage:
        """A real storage that aliases this one for as long as a tensor uses it."""
        storage.check_alive()
        self.catch_up(storage)
        storage.backing.norms = None
        self.tidy()
        self.before_use([(storage, 0, storage.nbytes, Mode.READ)])
        if on_disk and not self._adoption_failed:
            with suppress(TorchspillError):  # On a full disk, the ordinary storage serves.
                self.page_if_unshared(storage)
        if storage.place is Place.IN_PLACE:
            if not on_disk:
                self._leave_place(storage)  # It comes back by itself, once it has been looked at again.
            elif storage.on_gpu:
                return self._exposure.snapshot(storage)
            elif (window := self._window_in_place(storage)) is not None:
                return window
        for real in (storage.resident, storage.outside(), self.leases.lent(storage)):
            if real is not None:
                return real
        if storage.is_pinned():
            # Someone is using this very memory, so the values cannot move.
            lease = self.lease("share", [(storage, 0, storage.nbytes, Mode.WRITE)])
            real = lease.storages[storage]
            self.leases.let_go(lease, succeeded=True)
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

    @contextmanager
    def in_windows(self, spans: Sequence[Span]) -> Iterator[None]:
        """Inside, leases of these storages take no room: a kernel reads and writes the spill file itself."""
        storages = dict.fromkeys(storage for storage, *_ in spans)
        with swept_throughout():
            held = [self._exposure.window(storage) for storage in storages]
            self.ram.make_room(min(_ROOM_FOR_WINDOWS, self.ram.limit))
            self.ram.host.close()
            try:
                yield
            finally:
                del held
                for storage, start, stop, mode in spans:
                    if mode is not Mode.READ:
                        storage.backing.norms = None
                        self.ram.transfers.count(storage.label.cargo("write", stop - start))
                    self.ram.transfers.count(storage.label.cargo("read", stop - start))
                    self._exposure.flush(storage)

    def _window_in_place(self, storage: PagedStorage) -> UntypedStorage | None:
        """None if an alias holds it where it is."""
        in_place = self.in_place[storage.device]
        if not storage.lives_in_its_window():
            for activation in in_place.live_activations():
                if activation.owner is storage:
                    activation.hand_to(storage)
            self.allocator.note_freed(storage.nbytes)
        with in_place.taken_out(storage):
            if storage.lives_in_its_window() or not storage.is_aliased():
                return self._exposure.window_in_place(storage)
        return None

    def resizable(self, storage: PagedStorage) -> UntypedStorage:
        """Like ``share``, in memory that can grow unless an alias prevents it."""
        storage.addressed_by = None
        if storage.place is Place.IN_PLACE:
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
        """Its ordinary memory has grown."""
        if storage.ordinary is not None and storage.nbytes != storage.ordinary.nbytes():
            storage.backing.nbytes = storage.ordinary.nbytes()
            if storage.place is Place.IN_PLACE:
                self._leave_place(storage)
                self.page_if_unshared(storage)

    def make_ordinary(self, storage: PagedStorage, values: UntypedStorage) -> None:
        self._free_beneath_a_saver(storage)
        storage.move_to_ordinary(values)
        self._share(storage)

    def _free_beneath_a_saver(self, storage: PagedStorage) -> None:
        """A window that is still held keeps its values, and is no longer the storage's."""
        backing = storage.backing
        if storage.held_window() is not None:
            backing.window = None
            storage.drop_window_storage()
        self._free(backing, storage.blocks)

    # --- Closing ---

    def discard(self, storage: PagedStorage) -> None:
        self._free_beneath_a_saver(storage)
        self.in_place[storage.device].remove(storage)
        if (anchor := storage.anchor()) is not None:
            anchor.last = None
        storage.drop()

    def close(self) -> None:
        """Every storage has been made ordinary, or discarded."""
        self.tidy()
        for in_place in self.in_place.values():
            in_place.narrow(at_most=0)
            for storage in in_place.live_storages():
                in_place.remove(storage)
        for storage in self.storages:
            storage.backing.source = None
        self.closed = True
        self.forecast.clear()
        self.norms = Norms()
        if self.gpu is not None:
            self.gpu.close()
        self.ram.close()
        self.allocator.close()


def storage_of(wrapper: Tensor) -> PagedStorage[Lender]:
    return private.own_storage(wrapper).paged  # type: ignore[attr-defined,no-any-return]
