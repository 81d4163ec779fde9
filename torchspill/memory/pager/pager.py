"""Takes storages in, keeps them within the limits, and lends their bytes to ops."""

import os
import sys
import time
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchspill import _gpu, _libc
from torchspill import _torch as private
from torchspill._libc import HUGE_PAGE, PAGE
from torchspill._sizes import MIB
from torchspill.errors import BudgetError, TorchspillError
from torchspill.memory.options import Options
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.pager.bundles import Bundles
from torchspill.memory.pager.copier import Copier
from torchspill.memory.pager.exclusion import Exclusion
from torchspill.memory.pager.exposure import Exposure
from torchspill.memory.pager.gpu import GpuCache
from torchspill.memory.pager.host_room import HostRoom
from torchspill.memory.pager.in_place import Activation, InPlace
from torchspill.memory.pager.leases import Lease, Leases, Span
from torchspill.memory.pager.peaks import Whereabouts
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.pager.shared import SharedStorages
from torchspill.memory.pager.timeline import Timeline
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.blocks import Backing, Block, Kind, Label, Mode, Place
from torchspill.memory.stateful.storage import PagedStorage, empty_storage, lead_of
from torchspill.memory.tiers.disk import DiskTier

#: In less, a product that does not fit is refused: a mistyped budget is far likelier than a giant layer.
LEAST_BUDGET_FOR_A_PRODUCT = 16 * MIB
_LARGEST_BLOCK = 64 * MIB
# A slice of a fused optimizer step may straddle two blocks in each of five tensors.
_BLOCKS_IN_A_BUDGET = 16
_SECONDS_BETWEEN_CHECKS_IN_PLACE = 0.01
_FEWEST_EXPERTS, _NARROWEST_EXPERT, _BLOCKS_IN_A_STACK = 4, 16, 64
_FINEST_GRAIN = 4 * PAGE
ACTIVATION = Label(Kind.ACTIVATION, "the forward pass")
_BORROWED = (
    "A tensor that borrows its memory, as torch.from_numpy's do, is being paged. It and the array will no "
    "longer see each other's writes. To keep them linked, take the array from the tensor: tensor.numpy(). "
    "To silence this, clone() the tensor first."
)


def block_bytes_for(limit: int) -> int:
    """A power of two, so that slices of any dtype end where blocks do."""
    return min(1 << max(limit // _BLOCKS_IN_A_BUDGET, PAGE).bit_length() - 1, _LARGEST_BLOCK)


def grain_for(shape: Sequence[int], nbytes: int, block_bytes: int) -> int:
    """The size of a tensor's blocks if it looks like a stack of experts, else 0."""
    if len(shape) != 3 or shape[0] < _FEWEST_EXPERTS or min(shape[1:]) < _NARROWEST_EXPERT:
        return 0
    # Only whole huge pages fault in quickly.
    least = HUGE_PAGE if nbytes >= _BLOCKS_IN_A_STACK * HUGE_PAGE // 2 else _FINEST_GRAIN
    return min(1 << max(nbytes // max(shape[0], _BLOCKS_IN_A_STACK), least).bit_length() - 1, block_bytes)


class Pager:
    """Storages keep their pager alive, and it refers to them only weakly. Callers hold ``exclusive()``."""

    def __init__(self, options: Options, disk: DiskTier, allocator: Allocator) -> None:
        self.options = options
        self._room = HostRoom(options, allocator)
        limit = self._room.limit
        self.block_bytes = block_bytes_for(min(limit, options.gpu_budget or limit))
        self.closed = False
        self.in_forward = False
        self.whereabouts = Whereabouts()
        self.ledger = Ledger()
        self.forecast = Forecast()
        self.ram = RamCache(disk, self.forecast, limit, self.block_bytes, options.eviction)
        self.allocator = allocator
        self.storages: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        self.shared = SharedStorages()
        self.bundles = Bundles(self.block_bytes)
        # For each device that it serves.
        self.in_place = {private.CPU: InPlace(self.ram, self.ledger)}
        self._next_check = 0.0
        # Those on which ops have used what is in place on the GPU.
        self._streams: set[_gpu.Stream] = set()
        self.leases = Leases(self.ram, self.forecast)
        self.timeline = Timeline(self.ram, self.leases, self.in_place.values(), self.storages)
        self._copier = Copier(self.ram, self.leases)
        self._exposure = Exposure(self.ram, self.leases, self._copier)
        self._dead: deque[tuple[Backing, Hashable, list[Block]]] = deque()
        self._adoption_failed = False
        self._lock = Exclusion()
        # The same lock, with no signal held back, which is enough for counting what is in place.
        self.counting = self._lock.without_holding_signals
        self._pid = os.getpid()

    @property
    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def exclusive(self) -> AbstractContextManager[Any]:
        if not self.in_own_process and not self.closed:
            raise TorchspillError(
                "A paged tensor was used in a forked process, such as a DataLoader worker, where its values "
                "are not. Use it in the process that manages it (num_workers=0), give the worker an ordinary "
                "copy, or start it with multiprocessing_context='spawn'."
            )
        return self._lock

    @property
    def gpu(self) -> GpuCache | None:
        return self.leases.gpu

    def already_serves(self, device: torch.device) -> bool:
        return device in self.in_place

    @property
    def pinned_bytes(self) -> int:
        return self.ram.pinned_bytes + (0 if self.gpu is None else self.gpu.pinned_bytes)

    def _free(self, backing: Backing, blocks: list[Block]) -> None:
        backing.is_unused = False
        self._exposure.forget(backing)
        if self.gpu is not None:
            self.gpu.free(blocks)
        self.ram.free(backing, blocks)

    # --- What need not move. See Note [In place]. ---

    def note_hit(self, device: torch.device, result_bytes: int) -> bool:
        """Whether an op may run in place, and keep results of this size. It needs no lock."""
        in_place = self.in_place[device]
        # Beside blocks, work that went by the clock would make each pass's schedule differ from the last.
        if (in_place.has_everything and time.monotonic() > self._next_check) or os.getpid() != self._pid:
            with self.exclusive():
                self.timeline.tick()
                self.prepare()
                is_watchful = self.gpu is not None and self.gpu.room.measures_each_op
                self._next_check = 0 if is_watchful else time.monotonic() + _SECONDS_BETWEEN_CHECKS_IN_PLACE
        if (gpu := self.leases.gpu) is not None and in_place.cache is gpu:
            self._streams.add(gpu.gpu.current_stream())
        if in_place.has_everything:
            if in_place.nbytes + result_bytes > in_place.limit:
                return False
            self.forecast.steps_seen += 1
        return True

    def keep_in_place(self, tensor: Tensor, label: Label) -> PagedStorage | None:
        """Like ``adopt``, for a new tensor, if there is room to leave it where it is. It needs no lock."""
        ordinary, device = tensor.untyped_storage(), tensor.device
        with self.counting:
            in_place, nbytes = self.in_place[device], ordinary.nbytes()
            if not (in_place.has_room_for(nbytes) and ordinary.resizable()):
                return None
            if (storage := self._find(ordinary)) is None:
                storage = PagedStorage(self, self._forget, Backing(label, nbytes, 0, device), ordinary)
                self.storages.add(storage)
                if storage.backing.on_gpu:
                    self._note_home(storage)
                in_place.add(storage)
                storage.cache(tensor)
            return storage

    def _find_room_in_place(self, backing: Backing) -> bool:
        """If there is none, what is there has made way for blocks."""
        in_place, nbytes = self.in_place[backing.device], backing.nbytes
        while in_place.has_everything or (
            nbytes <= in_place.largest and backing.label.kind is not Kind.ACTIVATION
        ):
            if in_place.has_room_for(nbytes) or (not in_place.has_everything and in_place.widen_for(nbytes)):
                return True
            self._narrow(in_place)
        return False

    def start_moving(self, device: torch.device) -> None:
        """Takes all but the small into blocks, as far as aliases allow."""
        if self.in_place[device].has_everything:
            self._narrow(self.in_place[device])

    def move_everything(self) -> None:
        for in_place in self.in_place.values():
            if in_place.has_everything or in_place.largest:
                self._narrow(in_place, at_most=0)

    def _narrow(self, in_place: InPlace, at_most: int = sys.maxsize) -> None:
        def leaving() -> Iterator[PagedStorage]:
            return (s for reference in references if (s := reference()) and s.place is Place.IN_PLACE)

        self.forecast.expect_newcomers(in_place.largest)
        references = in_place.narrow(at_most)
        self.allocator.trim()
        try:
            for activation in in_place.live_activations():
                self.page_if_unshared(self.page_activation(activation))
            for storage in leaving():
                self._leave_place(storage)
                self.page_if_unshared(storage)
        finally:  # After a disk's error, the rest wait as shared storages do.
            for activation in in_place.live_activations():
                self.page_activation(activation)
            for storage in leaving():
                self._leave_place(storage)

    def page_activation(self, activation: Activation) -> PagedStorage:
        storage = self.adopt(activation.tensors[0].untyped_storage(), ACTIVATION)
        for tensor in activation.tensors:
            self.shared.note_saved(storage, tensor.nbytes)
        activation.hand_to(storage)
        return storage

    def seal_bundle(self) -> None:
        if (bundle := self.bundles.seal(self._adopt_saved)) is not None:
            self.page_if_unshared(bundle)

    def _unbundle_stragglers(self) -> None:
        for bundle, member in self.bundles.stragglers():
            alone = self._adopt_saved(
                self._copier.copy_out(bundle, member.start, member.start + member.nbytes)
            )
            member.home = alone
            self.page_if_unshared(alone)

    def _adopt_saved(self, ordinary: UntypedStorage) -> PagedStorage:
        storage = self.adopt(ordinary, ACTIVATION)
        self.shared.note_saved(storage, storage.nbytes)
        return storage

    def _leave_place(self, storage: PagedStorage) -> None:
        self.in_place[storage.device].remove(storage)
        self.relabel(storage, storage.label)  # It may have had no role.
        self.shared.add(storage)
        if storage.on_gpu and self.gpu is not None:
            for stream in (*self._streams, _gpu.current_stream(storage.device)):
                self.gpu.take_over(storage.backing, stream)

    # --- Between ops ---

    def _forget(self, storage: PagedStorage) -> None:
        """Queues a dead storage to be freed. Safe on any thread, at any moment."""
        backing = storage.backing
        if backing.place is Place.IN_PLACE:
            self.in_place[backing.device].remove(storage)
        if backing.label.role is not None or backing.on_gpu:
            self._dead.append((backing, backing.label.role, storage.blocks))
        storage.drop()

    def tidy(self) -> None:
        """Frees what has died, and ends the leases that are over. It cannot fail."""
        for in_place in self.in_place.values():
            in_place.book()
        if self.leases.outstanding:
            self.leases.collect()
        while self._dead:
            backing, role, blocks = self._dead.popleft()
            self.forecast.roles.forget(role)
            backing.source = None  # A recorded pass may keep its blocks, which would keep the file open.
            if blocks or backing.on_gpu:
                self._free(backing, blocks)
            if blocks:
                # Scheduling deaths keeps what is about to die from being written out first.
                self.leases.observe("free", dict.fromkeys(blocks, Mode.FREE))

    def prepare(self) -> None:
        """Does the work that has come up since the last op, and raises the errors of background threads."""
        if self.closed:
            return
        self.tidy()
        self.ram.settle_finished()
        # Retrying before each op would keep the user from reading what is still in memory.
        if self.shared and not self._adoption_failed:
            for storage in self.shared.some():
                self.page_if_unshared(storage)
        self._check_unmanaged()

    def _check_unmanaged(self) -> None:
        self._count_shared()
        if self.gpu is not None:
            self.gpu.room.measure_unmanaged(self.in_place[self.gpu.gpu.device].leaving_bytes, self._running)
            self.gpu.shrink_to_fit()
        in_place = self.in_place[private.CPU]
        # What was in place and has been freed is kept for the next step, as the pool of blocks is.
        managed = self.ram.host.used_bytes
        if in_place.has_everything:
            managed += in_place.peak_bytes - self.ram.bytes_set_aside
        if self._room.measure_unmanaged(
            managed + in_place.leaving_bytes + self.ram.made_room_for, self._running
        ):
            self.ram.limit = self._room.limit
        for in_place in self.in_place.values():
            if in_place.needs_narrowing():
                self._narrow(in_place)

    def _running(self) -> int | None:
        return self.whereabouts.now(self.in_forward)

    def note_peaks(self) -> None:
        """At once. It moves nothing, so it cannot fail."""
        managed = self.ram.host.used_bytes + self.in_place[private.CPU].leaving_bytes
        self.allocator.peaks.note(
            sum(_libc.resident_bytes()), managed, _libc.peak_resident_bytes(), self._running()
        )
        if self.gpu is not None and not self.closed:
            self.gpu.room.note_peak(self._running())

    def _count_shared(self) -> None:
        self.ram.held_elsewhere = self.shared.activation_bytes[False] + self.bundles.counted_bytes
        if self.gpu is not None:
            self.gpu.held_elsewhere = self.shared.activation_bytes[True]

    def page_all_unshared(self) -> None:
        self._adoption_failed = False
        self.prepare()
        while self.bundles.waiting_bytes:
            self.seal_bundle()
        for storage in self.shared:
            self.page_if_unshared(storage)

    def begin_pass(self, kind: Hashable, trains: bool, *, behind: bool = False) -> None:
        self._exposure.end()
        self._unbundle_stragglers()
        self.bundles.recount()
        for in_place in self.in_place.values():
            in_place.begin_pass()
        self.tidy()
        self.allocator.begin_pass(self.ledger.total() if self.gpu is None else 0)
        if self.gpu is not None:
            self.gpu.room.begin_pass(after_another=self.forecast.passes > 0)
        self.timeline.begin_pass(self.forecast.updated, trains)
        self.forecast.begin_pass(kind, trains, behind)
        on_gpu = 0 if self.gpu is None else self.gpu.room.kept
        self.ram.outlook.begin_pass(self.ram.limit, on_gpu)
        if self.gpu is not None:
            self.gpu.outlook.begin_pass(on_gpu)
        self.leases.reorder()

    def measure_anew(self) -> None:
        self.note_peaks()
        self.allocator.restart()
        if self.gpu is not None:
            self.tidy()
            self.gpu.room.forget_unmanaged()
        self._check_unmanaged()

    # --- Deferred ops ---

    def is_spilling(self) -> bool:
        """Whether a model has run, and some blocks have had to leave the device that computes."""
        if self.gpu is None:
            is_moving = self.forecast.passes > 0 and not self.in_place[private.CPU].has_everything
            return is_moving and self.ledger.total(self.ram.disk.name) > 0
        return self.forecast.passes > 0 and (self.gpu.is_spilling or self.options.updates_on_the_cpu)

    def note_write(self, storage: PagedStorage) -> None:
        """The program has changed the storage, whether or not the op has run."""
        self.forecast.note_write(storage.label)

    # --- Lending ---

    def lease(self, op: str, spans: Sequence[Span]) -> Lease:
        """It runs no deferred op. ``leases.let_go`` ends it."""
        self.timeline.tick()
        try:
            return self.leases.take(op, spans)
        except BudgetError as error:
            needed = error.least_budget or 0
            is_for_windows = self.gpu is None and LEAST_BUDGET_FOR_A_PRODUCT <= self.ram.limit < needed
            if is_for_windows or not any(in_place.nbytes for in_place in self.in_place.values()):
                raise
        self.move_everything()
        return self.leases.take(op, spans)

    def limit_on(self, device: torch.device) -> int:
        return self.ram.limit if self.gpu is None or device == private.CPU else self.gpu.room.limit

    def has_room_for(self, nbytes: int, device: torch.device) -> bool:
        """Whether a storage of this size could be pinned, with room left for ops to run beside it."""
        return nbytes <= self.limit_on(device) // 4

    # --- Taking storages in ---

    def create(
        self, nbytes: int, label: Label, lead: int = 0, device: torch.device = private.CPU, grain: int = 0
    ) -> PagedStorage:
        """A storage of zeros."""
        if (storage := self.create_in_blocks(nbytes, label, lead, device, grain)) is None:
            with private.without_dispatch():
                zeros = empty_storage(nbytes, lead, device).fill_(0)  # type: ignore[attr-defined]
            storage = self.adopt(zeros, label)
            storage.backing.grain = grain
            del zeros
            self.page_if_unshared(storage)
        return storage

    def create_in_blocks(
        self, nbytes: int, label: Label, lead: int, device: torch.device, grain: int = 0
    ) -> PagedStorage | None:
        """None if it should be in place."""
        backing = Backing(label, nbytes, lead, device, grain=grain)
        if self.closed or not nbytes or self._find_room_in_place(backing):
            return None
        return self._new_in_blocks(backing)

    def _new_in_blocks(self, backing: Backing) -> PagedStorage:
        storage = self._register(PagedStorage(self, self._forget, backing))
        storage.move_to_blocks(self._new_blocks(backing))
        return storage

    def clear(self, storage: PagedStorage) -> None:
        """Makes a storage zeros again, by dropping its blocks' contents."""
        self._free(storage.backing, storage.blocks)
        self.leases.observe("free", dict.fromkeys(storage.blocks, Mode.FREE))

    def adopt(self, storage: UntypedStorage, label: Label) -> PagedStorage:
        """Takes an ordinary storage, to be paged once no other tensor shares it."""
        adopted = getattr(storage, "paged", None) or self._find(storage)
        if adopted is None:
            backing = Backing(label, storage.nbytes(), 0, storage.device)
            adopted = self._register(PagedStorage(self, self._forget, backing, storage))
            self._share(adopted)
            if backing.on_gpu:
                # What torch did not allocate cannot be freed by dropping it.
                adopted.stays_shared = not (storage.resizable() or hasattr(storage, "owner"))
            elif label.kind not in (Kind.ACTIVATION, Kind.TEMPORARY) and private.borrows_its_memory(storage):
                adopted.stays_shared, from_a_file = _libc.mapping_at(storage.data_ptr())
                if not (adopted.stays_shared or from_a_file):
                    warnings.warn(_BORROWED, stacklevel=1)
        return adopted

    def _find(self, ordinary: UntypedStorage) -> PagedStorage | None:
        return self.in_place[ordinary.device].find(ordinary) or self.shared.find(ordinary)

    def _share(self, storage: PagedStorage) -> None:
        if storage.backing.on_gpu:
            self._note_home(storage)
        self.shared.add(storage)

    def _note_home(self, storage: PagedStorage) -> None:
        storage.backing.home = storage.backing.stream = _gpu.current_stream(storage.backing.device)

    def relabel(self, storage: PagedStorage, label: Label) -> None:
        self.forecast.roles.assign(storage, label)
        self.in_place[storage.device].note_kind(storage)
        storage.forbid_const_pointers()

    def _register(self, storage: PagedStorage) -> PagedStorage:
        self.storages.add(storage)
        self.forecast.roles.assign(storage, storage.label)
        return storage

    def _new_blocks(self, backing: Backing) -> list[Block]:
        total, size = backing.padded_bytes, backing.grain or self.block_bytes
        starts = enumerate(range(0, total, size))
        return [
            Block(backing, index, start, min(size, total - start), self.ledger) for index, start in starts
        ]

    def page_if_unshared(self, storage: PagedStorage) -> None:
        if storage.ordinary is None or self.closed or storage.resident is not None or storage.stays_shared:
            return
        if storage.repointed is not None:
            storage.recall()
        if storage.place is Place.IN_PLACE or not 0 < storage.nbytes == storage.ordinary.nbytes():
            return
        if storage.last_deferred() is None and self._find_room_in_place(storage.backing):
            if storage.place is Place.SHARED:  # Making room may have moved it.
                self._leave_in_place(storage)
            return
        self.start_moving(storage.device)
        if storage.ordinary is None or storage.is_aliased():
            return
        lives_in_its_window = storage.lives_in_its_window()
        self._move_to_blocks(storage)
        if lives_in_its_window:
            self._exposure.window(storage)  # Its address may still be in use.
        self._check_unmanaged()  # What was copied is now a hole in the heap, and many may come at once.

    def _move_to_blocks(self, storage: PagedStorage) -> None:
        ordinary = storage.ordinary
        assert ordinary is not None
        norms = self._norms_to_keep(storage)
        self.note_write(storage)
        storage.backing.lead, storage.backing.shift = lead_of(ordinary.data_ptr(), storage.device), 0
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
        storage.move_to_blocks(blocks)
        storage.backing.norms = norms

    def _norms_to_keep(self, storage: PagedStorage) -> list[Any] | None:
        """A last look at a storage's values, before they go into blocks."""
        return None

    def _leave_in_place(self, storage: PagedStorage) -> None:
        """Memory that is borrowed, from a file that may change or from an array, is first made its own."""
        assert storage.ordinary is not None
        key = private.storage_id(storage.ordinary)
        if private.borrows_its_memory(storage.ordinary):
            if storage.is_aliased():
                return
            storage.ordinary = self._copier.copy_out(storage, 0, storage.nbytes)
        self.shared.remove(key)
        self.in_place[storage.device].add(storage)
