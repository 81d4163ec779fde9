"""The pager: takes storages in, lends their bytes to ops, and gives them back.

It implements the protocol in stateful/storage.py, whose note says where a storage's values can be.
"""

import ctypes
import dataclasses
import gc
import os
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import UntypedStorage

from torchspill import _libc
from torchspill import _torch_private as private
from torchspill._libc import PAGE
from torchspill._sizes import MIB
from torchspill.errors import TorchspillError
from torchspill.memory.allocator import Allocator
from torchspill.memory.exclusion import Exclusion, note_progress
from torchspill.memory.forecast import Forecast
from torchspill.memory.mover import Mover
from torchspill.memory.pins import Pins
from torchspill.memory.policies import PlacementPolicy, Room
from torchspill.memory.shared import SharedStorages
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.deferral import Deferrals, DeferredOp
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.norms import Norms
from torchspill.memory.stateful.storage import (
    ALIGNMENT,
    Backing,
    Block,
    Kind,
    Label,
    Mode,
    PagedStorage,
    Pin,
    Span,
    empty_storage,
)
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.host import HostTier
from torchspill.memory.tiers.window import Window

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

    def __init__(
        self, room: Room, policy: PlacementPolicy, disk: DiskTier, eviction: str, allocator: Allocator
    ) -> None:
        limit = policy.kept_bytes(room)
        self.block_bytes = block_bytes_for(limit)
        self.closed = False
        self.in_forward = False
        self.ledger = Ledger()
        self.forecast = Forecast()
        self.mover = Mover(HostTier(self.block_bytes), disk, self.forecast, limit, eviction)
        self.allocator = allocator
        self.deferrals = Deferrals()
        self.norms = Norms()
        self.storages: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        self.shared = SharedStorages()
        self._room = room
        self._policy = policy
        self.pins = Pins(self.mover, self.forecast)
        self._dead: deque[tuple[Backing, list[Block]]] = deque()
        self._adoption_failed = False
        self._shown: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._lock = Exclusion()
        self._pid = os.getpid()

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
            self.mover.free(backing, blocks)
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
        self.mover.held_elsewhere = self.shared.activation_bytes
        if self.allocator.check(self.mover.host.used_bytes + self.mover.made_room_for):
            self._room = dataclasses.replace(self._room, peak_unmanaged=self.allocator.peak_unmanaged)
            self.mover.limit = self._policy.kept_bytes(self._room)

    def page_all_unshared(self) -> None:
        self._adoption_failed = False
        self.prepare()
        for storage in self.shared:
            self.page_if_unshared(storage)

    def begin_pass(self, kind: Hashable, trains: bool) -> None:
        if self._shown:
            gc.collect()  # torch.save leaves its storages in a cycle, and they keep the values on disk.
            self._shown.clear()
        self.tidy()
        self.allocator.begin_pass(self.ledger.total())
        self.deferrals.begin_round()
        self.forecast.begin_pass(kind, trains, bool(self.deferrals), self.mover.limit)
        self.mover.reorder()

    def measure_anew(self) -> None:
        self.allocator.restart()
        self._check_unmanaged()

    # --- Deferred ops ---

    def is_spilling(self) -> bool:
        return self.forecast.passes > 0 and self.ledger.total(self.mover.disk.name) > 0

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
        pin = Pin({})
        reach: dict[PagedStorage, int] = {}
        for storage, start, stop, mode in spans:
            self._check_alive(storage)
            outside = storage.outside()
            if outside is not None:
                pin.storages[storage] = outside
                continue
            reach[storage] = max(reach.get(storage, 0), stop)
            for block, first, last in self._parts(storage.backing, storage.blocks, start, stop):
                covered = (first, last) == block.byte_range
                wanted = Mode.WRITE if mode is Mode.OVERWRITE and not covered else mode
                pin.blocks[block] = wanted if pin.blocks.get(block, wanted) is wanted else Mode.WRITE
        self.pins.acquire(op, pin)
        for storage, stop in reach.items():
            # It ends with the span, so a kernel that would resize its output past that raises.
            pin.storages[storage] = storage.real_storage(
                storage.backing.address, stop, storage.backing.memory
            )
        return pin

    def has_room_for(self, nbytes: int) -> bool:
        return nbytes <= self.mover.limit // 4

    def unpin(self, pin: Pin, succeeded: bool) -> None:
        self.pins.let_go(pin, succeeded)

    def _parts(
        self, backing: Backing, blocks: list[Block], start: int, stop: int
    ) -> list[tuple[Block, int, int]]:
        """Each block that holds some of a storage's bytes ``start`` to ``stop``, and which of them."""
        if start == stop:
            return []
        first, last = ((backing.lead + at) // self.block_bytes for at in (start, stop - 1))
        return [
            (b, max(start, b.byte_range[0]), min(stop, b.byte_range[1])) for b in blocks[first : last + 1]
        ]

    def _check_alive(self, storage: PagedStorage) -> None:
        if not storage.backing.alive:
            raise TorchspillError(
                f"The {storage.label} was dropped by manager.close(discard=True). "
                "Use manager.close() to keep the values."
            )

    # --- Taking storages in ---

    def create(self, nbytes: int, label: Label, lead: int = 0) -> PagedStorage:
        if self.closed or not nbytes:
            return self.adopt(
                torch.zeros(nbytes, dtype=torch.uint8, device=private.CPU).untyped_storage(), label
            )
        storage = self._register(PagedStorage(self, Backing(label, nbytes, lead)))
        storage.blocks = self._new_blocks(storage.backing)
        return storage

    def clear(self, storage: PagedStorage) -> None:
        self.mover.free(storage.backing, storage.blocks)
        self.pins.observe("free", dict.fromkeys(storage.blocks, Mode.FREE))

    def adopt(self, storage: UntypedStorage, label: Label) -> PagedStorage:
        adopted = getattr(storage, "paged", None) or self.shared.find(storage)
        if adopted is None:
            adopted = self._register(PagedStorage(self, Backing(label, storage.nbytes()), storage))
            self.shared.add(adopted)
            if label.kind not in (Kind.ACTIVATION, Kind.TEMPORARY) and private.borrows_its_memory(storage):
                adopted.stays_shared, from_a_file = _libc.mapping_at(storage.data_ptr())
                if not (adopted.stays_shared or from_a_file):
                    warnings.warn(_BORROWED, stacklevel=1)
        return adopted

    def relabel(self, storage: PagedStorage, label: Label) -> None:
        self.forecast.assign(storage, label)

    def _register(self, storage: PagedStorage) -> PagedStorage:
        self.storages.add(storage)
        self.forecast.assign(storage, storage.label)
        return storage

    def _new_blocks(self, backing: Backing) -> list[Block]:
        total, size = backing.padded_bytes, self.block_bytes
        starts = enumerate(range(0, total, size))
        return [
            Block(backing, index, start, min(size, total - start), self.ledger) for index, start in starts
        ]

    def page_if_unshared(self, storage: PagedStorage) -> None:
        ordinary = storage.ordinary
        if ordinary is None or self.closed or storage.resident is not None or storage.stays_shared:
            return
        if storage.repointed is not None:
            storage.recall()
        if private.storage_has_tensors(ordinary) or not 0 < storage.nbytes == ordinary.nbytes():
            return
        norms = self.norms.after_write(storage)
        self.note_write(storage)
        storage.backing.lead = ordinary.data_ptr() % ALIGNMENT
        blocks = self._new_blocks(storage.backing)
        self.shared.remove(private.storage_id(ordinary))
        self.mover.held_elsewhere = self.shared.activation_bytes
        try:
            self._fill(storage.backing, blocks, ordinary)
        except BaseException:
            self._adoption_failed = True
            self.mover.free(storage.backing, blocks)
            self.shared.add(storage)
            raise
        storage.blocks, storage.ordinary, storage.backing.norms = blocks, None, norms
        del ordinary
        self._check_unmanaged()  # What was copied is now a hole in the heap, and many may come at once.

    def _fill(self, backing: Backing, blocks: list[Block], source: UntypedStorage) -> None:
        if blocks[0].size > self.mover.limit - self.pins.nbytes:
            self.mover.store_directly(backing, blocks, _libc.buffer_at(source.data_ptr(), backing.nbytes))
            return
        for block in blocks:
            first, last = block.byte_range
            with self.pins.holding("adopt", block, Mode.OVERWRITE):
                copy_bytes(backing.address + first, source.data_ptr() + first, last - first)

    # --- Giving values out ---

    def read(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        """Like ``copy_out``, but block by block through memory, so that the schedule can prefetch it."""
        self.deferrals.catch_up([storage])
        if storage.outside() is not None or self.block_bytes > self.mover.limit - self.pins.nbytes:
            return self.copy_out(storage, start, stop)
        self._check_alive(storage)
        copy = empty_storage(stop - start, storage.backing.lead + start)
        for block, first, last in self._parts(storage.backing, storage.blocks, start, stop):
            with self.pins.holding("read", block, Mode.READ):
                copy_bytes(copy.data_ptr() + first - start, storage.backing.address + first, last - first)
        return copy

    def copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        self.catch_up(storage)
        return self._copy_out(storage, start, stop)

    def _copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        self._check_alive(storage)
        outside = storage.outside()
        copy = empty_storage(
            stop - start, (storage.backing.lead if outside is None else outside.data_ptr()) + start
        )
        if outside is not None:
            copy_bytes(copy.data_ptr(), outside.data_ptr() + start, stop - start)
            return copy
        for block, first, last in self._parts(storage.backing, storage.blocks, start, stop):
            self.mover.copy_out(block, first, last, copy.data_ptr() + first - start)
        return copy

    def share(self, storage: PagedStorage, *, on_disk: bool) -> UntypedStorage:
        self._check_alive(storage)
        self.catch_up(storage)
        storage.backing.norms = None
        self.tidy()
        if on_disk and not self._adoption_failed:
            with suppress(TorchspillError):  # On a full disk, the ordinary storage serves.
                self.page_if_unshared(storage)
        for real in (storage.resident, storage.outside(), self.pins.loans.lent(storage)):
            if real is not None:
                return real
        if any(block.pins for block in storage.blocks):
            # Someone is using this very memory, so the values cannot move.
            pin = self.pin("share", [Span(storage, 0, storage.nbytes, Mode.WRITE)])
            real = pin.storages[storage]
            self.unpin(pin, succeeded=True)
            return real
        if on_disk:
            try:
                return self._show_on_disk(storage)
            except TorchspillError:
                self._adoption_failed = True  # A full disk must not stop the user from saving to another one.
        self.make_ordinary(storage, self.copy_out(storage, 0, storage.nbytes))
        assert storage.ordinary is not None
        return storage.ordinary

    def make_ordinary(self, storage: PagedStorage, values: UntypedStorage) -> None:
        blocks, storage.blocks, storage.ordinary = storage.blocks, [], values
        if storage.window is not None and storage.window.region is not None:
            storage.window = storage.window_storage = None
        self.mover.free(storage.backing, blocks)
        self.shared.add(storage)

    def _show_on_disk(self, storage: PagedStorage) -> UntypedStorage:
        mover = self.mover
        for block in storage.blocks:
            if block.tier != mover.disk.name:
                if block.is_null():
                    mover.fetch(block, read=True)
                    mover.mark_used(block)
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
            real = storage.real_storage(address, storage.nbytes, storage.window)
            storage.window_storage = weakref.ref(real)
        self._shown.add(real)
        return real

    # --- Closing ---

    def discard(self, storage: PagedStorage) -> None:
        self.mover.free(storage.backing, storage.blocks)
        storage.backing.alive = False
        if (backlog := storage.backlog()) is not None:
            backlog.last = None
        storage.blocks, storage.ordinary, storage.window, storage.window_storage = [], None, None, None

    def close(self) -> None:
        """Every storage has been made ordinary, or discarded."""
        self.tidy()
        self.closed = True
        self.forecast.clear()
        self.norms = Norms()
        self.mover.close()
        self.allocator.close()


def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Large copies go through torch, which uses all of its threads."""
    if nbytes < MIB:
        ctypes.memmove(target, source, nbytes)
        return
    layout = Layout(torch.uint8, (nbytes,), (1,), 0)
    with private.without_dispatch():
        layout.over(private.storage_at(target, nbytes)).copy_(layout.over(private.storage_at(source, nbytes)))
