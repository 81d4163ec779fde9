"""Lends the memory of blocks. Each lease that is taken is one compute step.

Whatever uses that memory holds a lease: an op, a copy, ``manager.resident()``, a collective that is still
running, or a tensor that an op left on it. A block counts its leases, and is *pinned* while it has any.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import UntypedStorage

from torchspill import _gpu
from torchspill._sizes import format_size
from torchspill.errors import BudgetError
from torchspill.memory.pager.gpu import GpuCache, frame_around, run_of
from torchspill.memory.pager.ram import RamCache
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.stateful.blocks import Backing, Block, Frame, Mode, Place, bytes_of
from torchspill.memory.stateful.storage import PagedStorage

# A storage, the first of its bytes that is wanted, the one after the last, and what is done with them.
Span: TypeAlias = tuple[PagedStorage, int, int, Mode]


class Lease:
    """Blocks that are held in memory, and real storages over them."""

    __slots__ = ("blocks", "borrowed", "can_wait", "frames", "storages", "unread", "wholes", "work")

    def __init__(self, blocks: dict[Block, Mode]) -> None:
        self.blocks = blocks
        self.storages: dict[PagedStorage, UntypedStorage] = {}
        # Of each storage on a GPU: all of its blocks, and the frame that holds those in use.
        self.wholes: dict[Backing, list[Block]] = {}
        self.frames: dict[Backing, Frame] = {}
        # Blocks whose read was skipped: they hold nothing until the op has succeeded.
        self.unread: list[Block] = []
        # The collective that is still using the blocks, and whether waiting for it is safe.
        self.work: Any = None
        self.can_wait = False
        # Its real storages, once its taker has let go.
        self.borrowed: dict[PagedStorage, weakref.ref[UntypedStorage]] = {}

    def part_for(self, storage: PagedStorage) -> "Lease":
        """So that each storage can be let go by itself."""
        part = Lease({block: self.blocks[block] for block in storage.blocks if block in self.blocks})
        part.storages[storage], backing = self.storages[storage], storage.backing
        if backing in self.frames:
            part.wholes[backing], part.frames[backing] = self.wholes[backing], self.frames[backing]
        return part

    def is_over(self) -> bool:
        if self.work is not None:
            return bool(self.work.is_completed())
        # A collective whose handle was dropped still runs, and holds its tensors until it ends.
        return not any(borrowed() is not None for borrowed in self.borrowed.values())

    def on_host(self) -> dict[Block, Mode]:
        if not self.wholes:
            return self.blocks
        return {block: mode for block, mode in self.blocks.items() if not block.backing.on_gpu}

    def on_gpu(self) -> dict[Backing, dict[Block, Mode]]:
        by_storage: dict[Backing, dict[Block, Mode]] = {}
        for block, mode in self.blocks.items():
            if block.backing.on_gpu:
                by_storage.setdefault(block.backing, {})[block] = mode
        return by_storage

    def show_to_forks(self) -> None:
        """For memory that ordinary tensors may use. A forked worker would read zeros from them."""
        for block in self.on_host():
            assert block.backing.memory is not None
            block.backing.memory.show_to_forks(True)


class Leases:
    """Callers hold the pager's lock."""

    def __init__(self, ram: RamCache, forecast: Forecast) -> None:
        self.gpu: GpuCache | None = None
        # Those that something still uses, after their taker has let go.
        self.outstanding: list[Lease] = []
        self._ram = ram
        self._forecast = forecast

    def has_room_for(self, block: Block) -> bool:
        if self.gpu is not None and block.backing.on_gpu:
            return block.size <= self.gpu.room.limit - self.gpu.bytes_set_aside - self.gpu.pinned_bytes
        return block.size <= self._ram.limit - self._ram.bytes_set_aside - self._ram.pinned_bytes

    # --- Taking ---

    def take(self, op: str, spans: Sequence[Span]) -> Lease:
        """Brings the spans into memory, and holds them there."""
        blocks: dict[Block, Mode] = {}
        reach: dict[PagedStorage, int] = {}
        lease = Lease(blocks)
        for storage, start, stop, mode in spans:
            backing, storage.addressed_by, storage.is_as_shown = storage.backing, None, False
            if backing.place is not Place.BLOCKS and self._is_outside(storage, lease):
                continue
            if stop >= reach.get(storage, 0):
                reach[storage] = stop
            if backing.on_gpu:
                lease.wholes[backing] = storage.blocks
            for block in storage.blocks_over(start, stop):
                is_partly = mode is Mode.OVERWRITE and (
                    start > block.byte_range[0] or stop < block.byte_range[1]
                )
                blocks[block] = Mode.WRITE if is_partly or blocks.get(block, mode) is not mode else mode
        self._acquire(op, lease)
        for storage, stop in reach.items():
            # It ends with the span, so a kernel that would resize its output past that raises.
            backing, frame = storage.backing, lease.frames.get(storage.backing)
            address, owner = (backing.address, backing.memory) if frame is None else (frame.address, frame)
            lease.storages[storage] = storage.real_storage(address, stop, owner)
        return lease

    def _is_outside(self, storage: PagedStorage, lease: Lease) -> bool:
        storage.check_alive()
        if (outside := storage.outside()) is None:
            return False
        lease.storages[storage] = outside
        if storage.on_gpu and self.gpu is not None and not self.gpu.is_closed:
            self.gpu.take_over(storage.backing, _gpu.current_stream(storage.device))
        return True

    def take_block(self, op: str, whole: list[Block], block: Block, mode: Mode) -> Lease:
        """For a copy, which needs no real storage. ``whole`` is all the blocks of its storage."""
        lease = Lease({block: mode})
        if block.backing.on_gpu:
            lease.wholes[block.backing] = whole
        self._acquire(op, lease)
        return lease

    def _acquire(self, op: str, lease: Lease) -> None:
        if not lease.blocks:
            return
        self._acquire_on_host(op, lease)
        if self.gpu is not None:
            try:
                if lease.wholes:
                    self._acquire_on_gpu(op, lease, self.gpu)
                self._ram.prefetch()
                self.gpu.prefetch()
            except BaseException:
                self.release(lease, succeeded=False)
                raise

    def _acquire_on_host(self, op: str, lease: Lease) -> None:
        ram, blocks = self._ram, lease.on_host()

        def needed() -> int:
            return ram.pinned_bytes + sum([block.size for block in blocks if not block.pins])

        if not blocks:
            self.observe(op, lease.blocks)
            return
        if ram.pinned_bytes + len(blocks) * ram.block_bytes > (limit := ram.limit - ram.bytes_set_aside):
            self._check_fits(op, blocks, needed, limit, "budget")
        absent = [block for block in blocks if not ram.pin(block)]
        try:
            self.observe(op, lease.blocks)
            for block in absent:
                if blocks[block] is Mode.OVERWRITE:
                    lease.unread.append(block)
                ram.fetch(block, read=blocks[block] is not Mode.OVERWRITE)
            if self.gpu is None:  # Otherwise it could evict what is about to be uploaded.
                ram.prefetch()
            for block, mode in blocks.items():
                # An op may read a block while it is being written back, but not change it.
                if block.transfer is not None and not (block.transfer.is_write and mode is Mode.READ):
                    ram.settle(block)
                if not block.is_in_ram:  # Its read failed while room was being made for another.
                    ram.fetch(block, read=True)
                    ram.settle(block)
        except BaseException:
            for block in blocks:
                ram.unpin(block, Mode.READ, is_garbage=block in lease.unread)
            raise

    def _acquire_on_gpu(self, op: str, lease: Lease, gpu: GpuCache) -> None:
        wanted, stream = lease.on_gpu(), gpu.gpu.current_stream()
        frames = {backing: frame_around(blocks) for backing, blocks in wanted.items()}
        present = [frame for frame in frames.values() if frame is not None]
        runs = {b: gpu.run_for(lease.wholes[b], wanted[b]) for b, frame in frames.items() if frame is None}
        nbytes = sum([frame.size for frame in present if not frame.pins]) + sum(map(bytes_of, runs.values()))
        if tightly := gpu.pinned_bytes + nbytes > (limit := gpu.room.limit - gpu.bytes_set_aside):
            runs = {backing: run_of(lease.wholes[backing], wanted[backing]) for backing in wanted}
            blocks = [block for run in runs.values() for block in run]

            def needed() -> int:
                return gpu.pinned_bytes + sum(b.size for b in blocks if not (b.frame and b.frame.pins))

            self._check_fits(op, blocks, needed, limit, "GPU budget")
        # Those that are there come first, or making room for the others could evict them.
        for backing in sorted(frames, key=runs.__contains__) if runs else frames:
            backing.unmap()
            frame = frames[backing]
            if frame is None or tightly:
                frame = gpu.frame_for(runs[backing], wanted[backing], stream, tightly=tightly)
            gpu.pin(frame, wanted[backing], stream)
            lease.frames[backing] = frame

    def _check_fits(
        self, op: str, blocks: Iterable[Block], needed: Callable[[], int], limit: int, budget: str
    ) -> None:
        if needed() > limit and self.outstanding:
            self.collect()
            while needed() > limit and self._wait_for_oldest_collective():
                self.collect()
            if needed() > limit:
                gc.collect()  # A borrower may be garbage in a cycle.
                self.collect()
        if needed() > limit:
            raise _too_small(op, blocks, needed(), limit, budget)

    # --- The schedule ---

    def observe(self, op: str, blocks: dict[Block, Mode]) -> None:
        forecast = self._forecast
        was_following = forecast.following
        jumped = forecast.observe(op, blocks)
        if forecast.following != was_following:
            self.reorder()
        elif jumped:
            self._ram.residents.rekey(jumped, forecast.blocks_at(jumped))
            if self.gpu is not None:
                self.gpu.residents.rekey(jumped, (b.frame for b in forecast.blocks_at(jumped) if b.frame))

    def reorder(self) -> None:
        self._ram.residents.reorder()
        if self.gpu is not None:
            self.gpu.residents.reorder()

    # --- Giving back ---

    def let_go(self, lease: Lease, succeeded: bool) -> None:
        """It ends when its collective has completed, or when the last tensor on its memory has gone."""
        # After a failure, what still refers to the memory is the traceback.
        if succeeded and lease.blocks:
            lease.borrowed = {
                storage: weakref.ref(real)
                for storage, real in lease.storages.items()
                if storage.backing.place is Place.BLOCKS or real is not storage.outside()
            }
            lease.storages.clear()
            if not lease.is_over():
                self.outstanding.append(lease)
                lease.show_to_forks()
                return
        lease.storages.clear()
        self.release(lease, succeeded)

    def release(self, lease: Lease, succeeded: bool) -> None:
        if self.gpu is not None and lease.frames:
            used, stream = lease.on_gpu(), _gpu.current_stream(self.gpu.gpu.device)
            for backing, frame in lease.frames.items():
                self.gpu.unpin(frame, used[backing], stream, succeeded=succeeded)
        for block, mode in lease.on_host().items():
            self._ram.unpin(block, mode, is_garbage=not succeeded and block in lease.unread)

    def collect(self, *, wait: bool = False) -> None:
        """Releases those outstanding that are over; with ``wait``, once the collectives have completed."""
        while wait and self._wait_for_oldest_collective():
            pass
        for lease in [lease for lease in self.outstanding if lease.is_over()]:
            self.outstanding.remove(lease)
            # A borrower may have written to anything that it held.
            lease.blocks = dict.fromkeys(lease.blocks, Mode.WRITE)
            self.release(lease, succeeded=True)

    def lent(self, storage: PagedStorage) -> UntypedStorage | None:
        """The real storage that a borrower has for the whole of ``storage``, if there is one."""
        for lease in self.outstanding:
            real = lease.borrowed[storage]() if storage in lease.borrowed and lease.work is None else None
            if real is not None and all(block in lease.blocks for block in storage.blocks):
                return real
        return None

    def _wait_for_oldest_collective(self) -> bool:
        """Every rank has issued it or will, so this cannot deadlock. A send or a receive could."""
        for lease in self.outstanding:
            if lease.work is not None and lease.can_wait:
                lease.work.wait()
                lease.work, lease.borrowed = None, {}
                return True
        return False


def _too_small(op: str, blocks: Iterable[Block], needed: int, limit: int, budget: str) -> BudgetError:
    sizes: dict[Backing, int] = {}
    for block in blocks:
        sizes[block.backing] = sizes.get(block.backing, 0) + block.size
    largest = sorted(sizes.items(), key=lambda entry: -entry[1])
    operands = ", ".join(f"the {backing.label} ({format_size(size)})" for backing, size in largest[:3])
    if len(largest) > 3:
        operands += f" and {len(largest) - 3} more"
    held = needed - sum(sizes.values())
    beside = f", beside {format_size(held)} held by manager.resident() or an alias" if held > 0 else ""
    cause = f"The {budget} of {format_size(limit)} is too small: {op} needs {operands} in memory at once"
    return operands_do_not_fit(f"{cause}{beside}.", needed)


def operands_do_not_fit(cause: str, least: int) -> BudgetError:
    error = BudgetError(
        f"{cause} The least budget that would do is {format_size(least)} ({least} bytes).", least
    )
    error._for_operands = cause
    return error
