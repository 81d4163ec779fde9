"""Holds blocks in memory while they are in use. Each time that it does is one compute step."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torchspill import _gpu
from torchspill._sizes import format_size
from torchspill.errors import BudgetError
from torchspill.memory.paged.storage import PagedStorage, Pin, Span
from torchspill.memory.pager.gpu_mover import GpuMover, frame_around, run_of, take_over
from torchspill.memory.pager.loans import Loans
from torchspill.memory.pager.mover import Mover
from torchspill.memory.schedule.forecast import Forecast
from torchspill.memory.stateful import TensorState
from torchspill.memory.stateful.blocks import Backing, Block, Mode


class Pins:
    """``nbytes`` is the size of the blocks that are pinned in host memory now."""

    def __init__(self, mover: Mover, forecast: Forecast) -> None:
        self.nbytes = 0
        self.loans = Loans()
        self.gpu: GpuMover | None = None
        self._mover = mover
        self._forecast = forecast

    def has_room_for(self, block: Block) -> bool:
        if self.gpu is not None and block.backing.on_gpu:
            return block.size <= self.gpu.room.limit - self.gpu.pinned_bytes
        return block.size <= self._mover.limit - self.nbytes

    def pin(self, op: str, spans: Sequence[Span]) -> Pin:
        pin = Pin({})
        reach: dict[PagedStorage, int] = {}
        for storage, start, stop, mode in spans:
            storage.check_alive()
            outside, storage.addressed_by = storage.outside(), None
            if outside is not None:
                pin.storages[storage] = outside
                if storage.on_gpu and not storage.pager.closed:
                    take_over(storage.backing, _gpu.current_stream(storage.device))
                continue
            reach[storage] = max(reach.get(storage, 0), stop)
            if storage.on_gpu:
                pin.wholes[storage.backing] = storage.blocks
            for block, first, last in storage.parts(start, stop):
                covered = (first, last) == block.byte_range
                wanted = Mode.WRITE if mode is Mode.OVERWRITE and not covered else mode
                pin.blocks[block] = wanted if pin.blocks.get(block, wanted) is wanted else Mode.WRITE
        self._acquire(op, pin)
        for storage, stop in reach.items():
            # It ends with the span, so a kernel that would resize its output past that raises.
            backing, frame = storage.backing, pin.frames.get(storage.backing)
            address, owner = (backing.address, backing.memory) if frame is None else (frame.address, frame)
            pin.storages[storage] = storage.real_storage(address, stop, owner)
        return pin

    def _acquire(self, op: str, pin: Pin) -> None:
        if not pin.blocks:
            return
        self._acquire_on_host(op, pin)
        if self.gpu is not None:
            try:
                self._acquire_on_gpu(op, pin, self.gpu)
                self._mover.prefetch()
                self.gpu.prefetch()
            except BaseException:
                self._release(pin, succeeded=False)
                raise

    def _acquire_on_gpu(self, op: str, pin: Pin, gpu: GpuMover) -> None:
        wanted = _on_gpu(pin)
        # Those that are there are held first, or making room for the others could evict them.
        present = [frame for blocks in wanted.values() if (frame := frame_around(blocks)) is not None]
        runs = {backing: gpu.run_for(pin.wholes[backing], blocks) for backing, blocks in wanted.items()}
        missing = sum(
            b.size for backing, run in runs.items() for b in run if not frame_around(wanted[backing])
        )
        tightly = gpu.pinned_bytes + missing + sum(f.size for f in present if not f.pins) > gpu.room.limit
        if tightly:
            present, runs = [], {backing: run_of(pin.wholes[backing], wanted[backing]) for backing in wanted}
            blocks = [block for run in runs.values() for block in run]

            def needed() -> int:
                return gpu.pinned_bytes + sum(b.size for b in blocks if not (b.frame and b.frame.pins))

            self._check_fits(op, blocks, needed, gpu.room.limit, "GPU budget")
        for frame in present:
            gpu.hold(frame)
        try:
            for backing, run in runs.items():
                backing.exposed = False
                pin.frames[backing] = gpu.pin(run, wanted[backing], tightly=tightly)
        finally:
            for frame in present:
                gpu.unpin(frame, {}, succeeded=True)

    def _acquire_on_host(self, op: str, pin: Pin) -> None:
        blocks = _on_host(pin)

        def needed() -> int:
            return self.nbytes + sum(block.size for block in blocks if not block.pins)

        self._check_fits(op, blocks, needed, self._mover.limit, "budget")
        mover, held = self._mover, Pin({})
        try:
            for block in blocks:
                self.nbytes += 0 if block.pins else block.size
                block.pins += 1
                held.blocks[block] = Mode.READ
                block.backing.exposed = False
                mover.residents.keep(block)
                if block.tier == mover.host.name:
                    block.trans_state(TensorState.COMPUTE)
            self.observe(op, pin.blocks)
            for block, mode in blocks.items():
                if block.tier != mover.host.name:
                    if mode is Mode.OVERWRITE:
                        held.unread.append(block)
                    mover.fetch(block, read=mode is not Mode.OVERWRITE)
            if self.gpu is None:  # Otherwise it could evict what is about to be uploaded.
                mover.prefetch()
            for block, mode in blocks.items():
                # An op may read a block while it is being written back, but not change it.
                if block.transfer is not None and not (block.transfer.is_write and mode is Mode.READ):
                    mover.settle(block)
                if block.tier != mover.host.name:  # Its read failed while room was being made for another.
                    mover.fetch(block, read=True)
                    mover.settle(block)
        except BaseException:
            self._release(held, succeeded=False)
            raise
        pin.unread = held.unread

    def observe(self, op: str, blocks: dict[Block, Mode]) -> None:
        forecast = self._forecast
        was_following = forecast.following
        jumped = forecast.observe(op, blocks)
        if forecast.following != was_following:
            self.reorder()
        elif jumped:
            self._mover.residents.rekey(jumped, forecast.blocks_at(jumped))
            if self.gpu is not None:
                self.gpu.residents.rekey(jumped, (b.frame for b in forecast.blocks_at(jumped) if b.frame))

    def reorder(self) -> None:
        self._mover.residents.reorder()
        if self.gpu is not None:
            self.gpu.residents.reorder()

    def _release(self, pin: Pin, succeeded: bool) -> None:
        mover = self._mover
        if self.gpu is not None and pin.frames:
            used = _on_gpu(pin)
            for backing, frame in pin.frames.items():
                self.gpu.unpin(frame, used[backing], succeeded)
        for block, mode in _on_host(pin).items():
            if mode is not Mode.READ:
                block.backing.norms = None
            block.pins -= 1
            self.nbytes -= 0 if block.pins else block.size
            if block.tier != mover.host.name:
                if not block.is_null():
                    block.trans_state(TensorState.HOLD)
            elif not succeeded and block in pin.unread:
                mover.release(block)
            else:
                block.dirty |= mode is not Mode.READ
                if not block.pins:
                    block.trans_state(TensorState.HOLD)
                    mover.residents.mark_used(block)
                    if block.dirty and mover.outlook.should_write_back(block):
                        mover.write_back_early(block)

    def _check_fits(
        self, op: str, blocks: Iterable[Block], needed: Callable[[], int], limit: int, budget: str
    ) -> None:
        if needed() > limit and self.loans:
            self.end_loans()
            while needed() > limit and self.loans.wait_for_oldest_collective():
                self.end_loans()
            if needed() > limit:
                gc.collect()  # A borrower may be garbage in a cycle.
                self.end_loans()
        if needed() > limit:
            raise _too_small(op, blocks, needed(), limit, budget)

    @contextmanager
    def holding(self, op: str, whole: list[Block], block: Block, mode: Mode) -> Iterator[None]:
        pin, succeeded = Pin({block: mode}), False
        if block.backing.on_gpu:
            pin.wholes[block.backing] = whole
        self._acquire(op, pin)
        try:
            yield
            succeeded = True
        finally:
            self._release(pin, succeeded)

    def let_go(self, pin: Pin, succeeded: bool) -> None:
        # After a failure, what still refers to the memory is the traceback.
        if not (succeeded and self.loans.take_if_borrowed(pin)):
            self._release(pin, succeeded)
        else:
            show_to_forks(pin)

    def end_loans(self, *, wait: bool = False) -> None:
        """Releases the loans that are over; with ``wait``, after the collectives have completed."""
        while wait and self.loans.wait_for_oldest_collective():
            pass
        for pin in self.loans.ended() if self.loans else ():
            # A borrower may have written to anything that it held.
            self._release(Pin(dict.fromkeys(pin.blocks, Mode.WRITE), {}, pin.wholes, pin.frames), True)


def _on_host(pin: Pin) -> dict[Block, Mode]:
    if not pin.wholes:
        return pin.blocks
    return {block: mode for block, mode in pin.blocks.items() if not block.backing.on_gpu}


def _on_gpu(pin: Pin) -> dict[Backing, dict[Block, Mode]]:
    by_storage: dict[Backing, dict[Block, Mode]] = {}
    for block, mode in pin.blocks.items():
        if block.backing.on_gpu:
            by_storage.setdefault(block.backing, {})[block] = mode
    return by_storage


def show_to_forks(pin: Pin) -> None:
    """For memory that ordinary tensors may use. A forked worker would read zeros from them."""
    for block in _on_host(pin):
        assert block.backing.memory is not None
        block.backing.memory.show_to_forks(True)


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
    return BudgetError(
        f"The {budget} of {format_size(limit)} is too small: {op} needs {operands} in memory at once"
        f"{beside}. The least budget that would do is {format_size(needed)} ({needed} bytes).",
        needed,
    )
