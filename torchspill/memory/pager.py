"""The pager: takes storages in, lends their bytes to ops, and gives them back.

It implements the protocol in stateful/storage.py, whose note says where a storage's values can be.
"""

import os
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import UntypedStorage

from torchspill import _gpu, _libc
from torchspill import _torch_private as private
from torchspill._libc import PAGE
from torchspill._sizes import MIB
from torchspill.errors import TorchspillError
from torchspill.memory.allocator import Allocator
from torchspill.memory.copier import Copier
from torchspill.memory.exclusion import Exclusion, note_progress
from torchspill.memory.exposure import Exposure
from torchspill.memory.forecast import Forecast
from torchspill.memory.gpu_mover import GpuMover
from torchspill.memory.gpu_room import GpuRoom
from torchspill.memory.host_room import HostRoom
from torchspill.memory.mover import Mover
from torchspill.memory.options import Options
from torchspill.memory.pins import Pins
from torchspill.memory.shared import SharedStorages
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.blocks import Backing, Block, Kind, Label, Mode
from torchspill.memory.stateful.deferral import Deferrals, DeferredOp
from torchspill.memory.stateful.norms import Norms
from torchspill.memory.stateful.storage import PagedStorage, Pin, Span, lead_of
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.pinned import PinnedPool
from torchspill.memory.timeline import Timeline

_LARGEST_BLOCK = 64 * MIB
# A slice of a fused optimizer step may straddle two blocks in each of five tensors.
_BLOCKS_IN_A_BUDGET = 16
_BORROWED = (
    "A tensor that borrows its memory, as torch.from_numpy's do, is being paged. It and the array will no "
    "longer see each other's writes. To keep them linked, take the array from the tensor: tensor.numpy(). "
    "To silence this, clone() the tensor first."
)


def block_bytes_for(limit: int) -> int:
    """A power of two, so that slices of any dtype end where blocks do."""
    return min(1 << max(limit // _BLOCKS_IN_A_BUDGET, PAGE).bit_length() - 1, _LARGEST_BLOCK)


class Pager:
    """Storages keep their pager alive, and it refers to them only weakly."""

    def __init__(self, options: Options, disk: DiskTier, allocator: Allocator) -> None:
        self._options = options
        self._room = HostRoom(options, allocator)
        limit = self._room.limit
        self.block_bytes = block_bytes_for(min(limit, options.gpu_budget or limit))
        self.closed = False
        self.in_forward = False
        self.ledger = Ledger()
        self.forecast = Forecast()
        self.mover = Mover(HostTier(self.block_bytes), disk, self.forecast, limit, options.eviction)
        self.allocator = allocator
        self.deferrals = Deferrals()
        self.norms = Norms()
        self.storages: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        self.shared = SharedStorages()
        self.pins = Pins(self.mover, self.forecast)
        self.timeline = Timeline(self.mover, self.pins, self.storages)
        self._copier = Copier(self.mover, self.pins)
        self._exposure = Exposure(self.mover, self.pins, self._copier, self.ledger)
        self._dead: deque[tuple[Backing, list[Block]]] = deque()
        self._adoption_failed = False
        self._lock = Exclusion()
        self._pid = os.getpid()
        if options.gpu is not None:
            self.serves(options.gpu)

    @property
    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def exclusive(self) -> AbstractContextManager[Any]:
        if not self.in_own_process and not self.closed:
            raise TorchspillError(
                "A paged tensor was used in a forked process, such as a DataLoader worker, where its values "
                "are not. Use it in the process that manages it, or give the worker an ordinary copy."
            )
        return self._lock

    # --- The GPU ---

    @property
    def gpu(self) -> GpuMover | None:
        return self.pins.gpu

    def serves(self, device: torch.device) -> bool:
        if self.gpu is None and _gpu.is_gpu(device) and not self.closed:
            options, gpu = self._options, _gpu.Gpu(device)
            room = GpuRoom(gpu, options.policy, options.gpu_budget)
            self.mover.pinned = PinnedPool(self.mover.host, gpu, self.block_bytes)
            self.pins.gpu = GpuMover(gpu, room, self.mover, self.forecast, self.ledger, options.eviction)
            self._room.note_gpu()
            self.mover.limit = self._room.limit
        return self.already_serves(device)

    def already_serves(self, device: torch.device) -> bool:
        return device == private.CPU or (self.gpu is not None and device == self.gpu.gpu.device)

    @property
    def pinned_bytes(self) -> int:
        return self.pins.nbytes + (0 if self.gpu is None else self.gpu.pinned_bytes)

    def relieve_gpu(self) -> bool:
        self.tidy()
        return self.gpu is not None and self.gpu.relieve()

    def _free(self, backing: Backing, blocks: list[Block]) -> None:
        self._exposure.forget(backing)
        if self.gpu is not None:
            self.gpu.free(blocks)
        self.mover.free(backing, blocks)

    # --- Between ops ---

    def forget(self, backing: Backing, blocks: list[Block]) -> None:
        backing.alive = False
        if blocks:
            self._dead.append((backing, blocks))

    def tidy(self) -> None:
        """Frees what has died, and ends the loans that are over. It cannot fail."""
        self.pins.end_loans()
        while self._dead:
            backing, blocks = self._dead.popleft()
            self._free(backing, blocks)
            # Scheduling deaths keeps what is about to die from being written out first.
            self.pins.observe("free", dict.fromkeys(blocks, Mode.FREE))

    def prepare(self) -> None:
        if self.closed:
            return
        self.tidy()
        self.mover.settle_finished()
        # Retrying before each op would keep the user from reading what is still in memory.
        if not self._adoption_failed:
            for storage in self.shared.some():
                self.page_if_unshared(storage)
        self._check_unmanaged()

    def _check_unmanaged(self) -> None:
        self._count_shared()
        if self.gpu is not None:
            self.gpu.room.measure_unmanaged()
            self.gpu.shrink_to_fit()
        if self._room.measure_unmanaged(self.mover.host.used_bytes + self.mover.made_room_for):
            self.mover.limit = self._room.limit

    def _count_shared(self) -> None:
        self.mover.held_elsewhere = self.shared.activation_bytes[False]
        if self.gpu is not None:
            self.gpu.held_elsewhere = self.shared.activation_bytes[True]

    def page_all_unshared(self) -> None:
        self._adoption_failed = False
        self.prepare()
        for storage in self.shared:
            self.page_if_unshared(storage)

    def begin_pass(self, kind: Hashable, trains: bool) -> None:
        self._exposure.end()
        self.tidy()
        self.allocator.begin_pass(self.ledger.total() if self.gpu is None else 0)
        self.deferrals.begin_round()
        if self.gpu is not None and self.forecast.passes:
            self.gpu.room.note_whole_step()
        self.timeline.begin_pass(self.forecast.updated, trains)
        self.forecast.begin_pass(kind, trains, bool(self.deferrals))
        on_gpu = 0 if self.gpu is None else self.gpu.room.kept
        self.mover.outlook.begin_pass(self.mover.limit, on_gpu)
        if self.gpu is not None:
            self.gpu.outlook.begin_pass(on_gpu)
        self.pins.reorder()

    def measure_anew(self) -> None:
        self.allocator.restart()
        self._check_unmanaged()

    # --- Deferred ops ---

    def is_spilling(self) -> bool:
        spills = self.ledger.total(self.mover.disk.name) > 0 if self.gpu is None else self.gpu.is_spilling
        return self.forecast.passes > 0 and spills

    def note_progress(self) -> None:
        note_progress()

    def note_write(self, storage: PagedStorage) -> None:
        self.forecast.note_write(storage.label)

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

    # --- Pinning ---

    def pin(self, op: str, spans: Sequence[Span]) -> Pin:
        self.timeline.tick()
        return self.pins.pin(op, spans)

    def limit_on(self, device: torch.device) -> int:
        return self.mover.limit if self.gpu is None or device == private.CPU else self.gpu.room.limit

    def has_room_for(self, nbytes: int, device: torch.device) -> bool:
        return nbytes <= self.limit_on(device) // 4

    def unpin(self, pin: Pin, succeeded: bool) -> None:
        self.pins.let_go(pin, succeeded)

    # --- Taking storages in ---

    def create(
        self, nbytes: int, label: Label, lead: int = 0, device: torch.device = private.CPU
    ) -> PagedStorage:
        if self.closed or not nbytes:
            return self.adopt(torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage(), label)
        storage = self._register(PagedStorage(self, Backing(label, nbytes, lead, device)))
        storage.blocks = self._new_blocks(storage.backing)
        return storage

    def clear(self, storage: PagedStorage) -> None:
        self._free(storage.backing, storage.blocks)
        self.pins.observe("free", dict.fromkeys(storage.blocks, Mode.FREE))

    def adopt(self, storage: UntypedStorage, label: Label) -> PagedStorage:
        adopted = getattr(storage, "paged", None) or self.shared.find(storage)
        if adopted is None:
            backing = Backing(label, storage.nbytes(), 0, storage.device)
            adopted = self._register(PagedStorage(self, backing, storage))
            self._share(adopted)
            if backing.on_gpu:
                # What torch did not allocate cannot be freed by dropping it.
                adopted.stays_shared = not (storage.resizable() or hasattr(storage, "owner"))
            elif label.kind not in (Kind.ACTIVATION, Kind.TEMPORARY) and private.borrows_its_memory(storage):
                adopted.stays_shared, from_a_file = _libc.mapping_at(storage.data_ptr())
                if not (adopted.stays_shared or from_a_file):
                    warnings.warn(_BORROWED, stacklevel=1)
        return adopted

    def _share(self, storage: PagedStorage) -> None:
        if storage.on_gpu:
            storage.backing.home = storage.backing.stream = _gpu.current_stream(storage.device)
        self.shared.add(storage)

    def relabel(self, storage: PagedStorage, label: Label) -> None:
        self.forecast.roles.assign(storage, label)

    def _register(self, storage: PagedStorage) -> PagedStorage:
        self.storages.add(storage)
        self.forecast.roles.assign(storage, storage.label)
        return storage

    def _new_blocks(self, backing: Backing) -> list[Block]:
        total, size = backing.padded_bytes, self.block_bytes
        starts = enumerate(range(0, total, size))
        return [
            Block(backing, index, start, min(size, total - start), self.ledger) for index, start in starts
        ]

    def page_if_unshared(self, storage: PagedStorage) -> None:
        if storage.ordinary is None or self.closed or storage.resident is not None or storage.stays_shared:
            return
        if storage.repointed is not None:
            storage.recall()
        if storage.is_aliased() or not 0 < storage.nbytes == storage.ordinary.nbytes():
            return
        ordinary = storage.ordinary
        norms = self.norms.after_write(storage)
        self.note_write(storage)
        storage.backing.lead = lead_of(ordinary.data_ptr(), storage.device)
        blocks = self._new_blocks(storage.backing)
        self.shared.remove(private.storage_id(ordinary))
        self._count_shared()
        try:
            self._copier.fill(blocks, ordinary)
        except BaseException:
            self._adoption_failed = True
            self._free(storage.backing, blocks)
            self.shared.add(storage)
            raise
        storage.blocks, storage.ordinary, storage.backing.norms = blocks, None, norms
        del ordinary
        self._check_unmanaged()  # What was copied is now a hole in the heap, and many may come at once.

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

    def make_ordinary(self, storage: PagedStorage, values: UntypedStorage) -> None:
        blocks, storage.blocks, storage.ordinary = storage.blocks, [], values
        self._free_beneath_a_saver(storage, blocks)
        self._share(storage)

    def _free_beneath_a_saver(self, storage: PagedStorage, blocks: list[Block]) -> None:
        """A window that is still held keeps its values, and is no longer the storage's."""
        backing = storage.backing
        if backing.window is None or storage.held_window() is None:
            self._free(backing, blocks)
            return
        window, backing.window = backing.window, None
        window.memory.is_given_away = True
        storage.drop_window_storage()
        self._free(backing, blocks)

    # --- Closing ---

    def discard(self, storage: PagedStorage) -> None:
        self._free_beneath_a_saver(storage, storage.blocks)
        storage.backing.alive = False
        if (anchor := storage.anchor()) is not None:
            anchor.last = None
        storage.blocks, storage.ordinary = [], None

    def close(self) -> None:
        """Every storage has been made ordinary, or discarded."""
        self.tidy()
        self.closed = True
        self.forecast.clear()
        self.norms = Norms()
        if self.gpu is not None:
            self.gpu.close()
        self.mover.close()
        self.allocator.close()
