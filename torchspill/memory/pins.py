"""Holds blocks in memory while they are in use. Each time that it does is one compute step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from torchspill._sizes import format_size
from torchspill.errors import BudgetError
from torchspill.memory.forecast import Forecast
from torchspill.memory.loans import Loans
from torchspill.memory.mover import Mover
from torchspill.memory.stateful import TensorState
from torchspill.memory.stateful.storage import Backing, Block, Mode, Pin


class Pins:
    """``nbytes`` is the size of the blocks that are pinned now."""

    def __init__(self, mover: Mover, forecast: Forecast) -> None:
        self.nbytes = 0
        self.loans = Loans()
        self._mover = mover
        self._forecast = forecast

    def acquire(self, op: str, pin: Pin) -> None:
        if not pin.blocks:
            return
        self._check_fits(op, pin)
        mover, held = self._mover, Pin({})
        try:
            for block in pin.blocks:
                self.nbytes += 0 if block.pins else block.size
                block.pins += 1
                held.blocks[block] = Mode.READ
                block.backing.exposed = False
                mover.keep(block)
                if block.tier == mover.host.name:
                    block.trans_state(TensorState.COMPUTE)
            self.observe(op, pin.blocks)
            for block, mode in pin.blocks.items():
                if block.tier != mover.host.name:
                    if mode is Mode.OVERWRITE:
                        held.unread.append(block)
                    mover.fetch(block, read=mode is not Mode.OVERWRITE)
            mover.prefetch()
            for block, mode in pin.blocks.items():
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
        was_following = self._forecast.following
        jumped = self._forecast.observe(op, blocks)
        if self._forecast.following != was_following:
            self._mover.reorder()
        elif jumped:
            self._mover.rekey(jumped)

    def _release(self, pin: Pin, succeeded: bool) -> None:
        mover = self._mover
        for block, mode in pin.blocks.items():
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
                    mover.mark_used(block)
                    if block.dirty and self._forecast.should_write_back(block):
                        mover.write_back_early(block)

    def _check_fits(self, op: str, pin: Pin) -> None:
        def needed() -> int:
            return self.nbytes + sum(block.size for block in pin.blocks if not block.pins)

        if needed() > self._mover.limit and self.loans:
            self.end_loans()
            while needed() > self._mover.limit and self.loans.wait_for_oldest_collective():
                self.end_loans()
            if needed() > self._mover.limit:
                gc.collect()  # A borrower may be garbage in a cycle.
                self.end_loans()
        if needed() > self._mover.limit:
            raise _too_small(op, pin, needed(), self._mover.limit)

    @contextmanager
    def holding(self, op: str, block: Block, mode: Mode) -> Iterator[None]:
        pin, succeeded = Pin({block: mode}), False
        self.acquire(op, pin)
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
            self._release(Pin(dict.fromkeys(pin.blocks, Mode.WRITE)), succeeded=True)


def show_to_forks(pin: Pin) -> None:
    """For memory that ordinary tensors may use. A forked worker would read zeros from them."""
    for block in pin.blocks:
        assert block.backing.memory is not None
        block.backing.memory.show_to_forks(True)


def _too_small(op: str, pin: Pin, needed: int, limit: int) -> BudgetError:
    sizes: dict[Backing, int] = {}
    for block in pin.blocks:
        sizes[block.backing] = sizes.get(block.backing, 0) + block.size
    largest = sorted(sizes.items(), key=lambda entry: -entry[1])
    operands = ", ".join(f"the {backing.label} ({format_size(size)})" for backing, size in largest[:3])
    if len(largest) > 3:
        operands += f" and {len(largest) - 3} more"
    held = needed - sum(sizes.values())
    beside = f", beside {format_size(held)} held by manager.resident() or an alias" if held > 0 else ""
    return BudgetError(
        f"The budget of {format_size(limit)} is too small: {op} needs {operands} in memory at once{beside}. "
        f"The least budget that would do is {format_size(needed)} ({needed} bytes).",
        needed,
    )
