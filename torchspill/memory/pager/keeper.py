"""Takes storages in, keeps them within the limits, and pins their bytes for ops."""

import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from torchspill import _gpu, _libc
from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill._sizes import MIB
from torchspill.errors import TorchspillError
from torchspill.memory.options import Options
from torchspill.memory.paged.deferral import Deferrals
from torchspill.memory.paged.norms import Norms
from torchspill.memory.paged.storage import PagedStorage, Pager, Pin, Span, empty_storage, lead_of
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.pager.copier import Copier
from torchspill.memory.pager.exclusion import Exclusion, note_progress
from torchspill.memory.pager.exposure import Exposure
from torchspill.memory.pager.gpu_mover import GpuMover
from torchspill.memory.pager.gpu_room import GpuRoom
from torchspill.memory.pager.host_room import HostRoom
from torchspill.memory.pager.in_place import Activation, InPlace
from torchspill.memory.pager.mover import Mover
from torchspill.memory.pager.pins import Pins
from torchspill.memory.pager.shared import SharedStorages
from torchspill.memory.pager.timeline import Timeline
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.blocks import Backing, Block, Kind, Label, Mode
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.pinned import PinnedPool

_LARGEST_BLOCK = 64 * MIB
# A slice of a fused optimizer step may straddle two blocks in each of five tensors.
_BLOCKS_IN_A_BUDGET = 16
_SECONDS_BETWEEN_CHECKS_IN_PLACE = 0.01
ACTIVATION = Label(Kind.ACTIVATION, "the forward pass")
_BORROWED = (
    "A tensor that borrows its memory, as torch.from_numpy's do, is being paged. It and the array will no "
    "longer see each other's writes. To keep them linked, take the array from the tensor: tensor.numpy(). "
    "To silence this, clone() the tensor first."
)


def block_bytes_for(limit: int) -> int:
    """A power of two, so that slices of any dtype end where blocks do."""
    return min(1 << max(limit // _BLOCKS_IN_A_BUDGET, PAGE).bit_length() - 1, _LARGEST_BLOCK)


class Keeper:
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
        self.in_place = InPlace(limit, self.ledger, self.mover.host)
        self._next_check = 0.0
        self.pins = Pins(self.mover, self.forecast)
        self.timeline = Timeline(self.mover, self.pins, self.in_place, self.storages)
        self._copier = Copier(self.mover, self.pins)
        self._exposure = Exposure(self.mover, self.pins, self._copier)
        self._dead: deque[tuple[Backing, list[Block]]] = deque()
        self._adoption_failed = False
        self._lock = Exclusion()
        # The same lock, with no signal held back, which is enough for counting what is in place.
        self.counting = self._lock.without_holding_signals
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
            self.start_moving()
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

    # --- While everything fits. See Note [In place]. ---

    def note_hit(self, result_bytes: int) -> bool:
        if time.monotonic() > self._next_check or os.getpid() != self._pid:
            with self.exclusive():
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS_IN_PLACE
                self.timeline.tick()
                self.prepare()
        if not self.in_place.has_room_for(result_bytes):
            return False
        self.forecast.steps_seen += 1
        return True

    def keep_in_place(self, tensor: Tensor, label: Label) -> PagedStorage | None:
        ordinary = tensor.untyped_storage()
        with self.counting:
            if not (tensor.is_cpu and ordinary.resizable() and self.in_place.has_room_for(ordinary.nbytes())):
                return None
            if (storage := self.in_place.find(ordinary) or self.shared.find(ordinary)) is None:
                storage = PagedStorage(cast(Pager, self), Backing(label, ordinary.nbytes()), ordinary)
                self.storages.add(storage)
                self.in_place.add(storage)
                storage.cache(tensor)
            return storage

    def start_moving(self) -> None:
        """Takes everything that is in place into blocks, as far as aliases allow."""
        in_place = self.in_place
        if not in_place.is_active:
            return
        in_place.end()
        self.allocator.trim()
        try:
            for activation in in_place.live_activations():
                storage = self.page_activation(activation)
                self.page_if_unshared(storage)
            for storage in in_place.live_storages():
                self._leave_place(storage)
                self.page_if_unshared(storage)
        finally:  # After a disk's error, the rest wait as shared storages do.
            for activation in in_place.live_activations():
                self.page_activation(activation)
            for storage in in_place.live_storages():
                self._leave_place(storage)

    def page_activation(self, activation: Activation) -> PagedStorage:
        storage = self.adopt(activation.tensors[0].untyped_storage(), ACTIVATION)
        for tensor in activation.tensors:
            self.shared.note_saved(storage, tensor.nbytes)
        activation.hand_to(storage)
        return storage

    def _leave_place(self, storage: PagedStorage) -> None:
        self.in_place.remove(storage)
        self.relabel(storage, storage.label)  # It may have had no role.
        self._share(storage)

    # --- Between ops ---

    def forget(self, storage: PagedStorage) -> None:
        storage.backing.alive = False
        self.in_place.remove(storage)
        if storage.blocks:
            self._dead.append((storage.backing, storage.blocks))

    def tidy(self) -> None:
        """Frees what has died, and ends the loans that are over. It cannot fail."""
        self.in_place.book()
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
        in_place = self.in_place
        # What was in place and has been freed is kept for the next step, as the pool of blocks is.
        managed = in_place.peak_bytes if in_place.is_active else in_place.nbytes + self.mover.host.used_bytes
        if self._room.measure_unmanaged(managed + self.mover.made_room_for):
            self.mover.limit = self._room.limit
        in_place.limit = self.mover.limit - self.mover.made_room_for
        if in_place.nbytes > in_place.limit:
            self.start_moving()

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
        self.in_place.passes += 1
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
        if self.closed or not nbytes or self.in_place.has_room_for(lead + nbytes):
            with private.without_dispatch():
                zeros = empty_storage(nbytes, lead, device).fill_(0)  # type: ignore[attr-defined]
            storage = self.adopt(zeros, label)
            del zeros
            self.page_if_unshared(storage)
            return storage
        self.start_moving()
        storage = self._register(PagedStorage(cast(Pager, self), Backing(label, nbytes, lead, device)))
        storage.blocks = self._new_blocks(storage.backing)
        return storage

    def clear(self, storage: PagedStorage) -> None:
        self._free(storage.backing, storage.blocks)
        self.pins.observe("free", dict.fromkeys(storage.blocks, Mode.FREE))

    def adopt(self, storage: UntypedStorage, label: Label) -> PagedStorage:
        adopted = getattr(storage, "paged", None) or self.shared.find(storage) or self.in_place.find(storage)
        if adopted is None:
            backing = Backing(label, storage.nbytes(), 0, storage.device)
            adopted = self._register(PagedStorage(cast(Pager, self), backing, storage))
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
        self.in_place.note_kind(storage)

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
        if storage.reals is not None or not 0 < storage.nbytes == storage.ordinary.nbytes():
            return
        if self.in_place.has_room_for(storage.nbytes):
            self._leave_in_place(storage)
            return
        self.start_moving()
        if storage.ordinary is None or storage.is_aliased():
            return
        ordinary, lives_in_its_window = storage.ordinary, storage.lives_in_its_window()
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
        if lives_in_its_window:
            self._exposure.window(storage)  # Its address may still be in use.
        self._check_unmanaged()  # What was copied is now a hole in the heap, and many may come at once.

    def _leave_in_place(self, storage: PagedStorage) -> None:
        """Memory that is borrowed, from a file that may change or from an array, is first made its own."""
        assert storage.ordinary is not None
        key = private.storage_id(storage.ordinary)
        if private.borrows_its_memory(storage.ordinary):
            if storage.is_aliased():
                return
            storage.ordinary = self._copier.copy_out(storage, 0, storage.nbytes)
        self.shared.remove(key)
        self.in_place.add(storage)
