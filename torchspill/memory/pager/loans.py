"""Pins that outlast their op, because something still uses the real memory."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import UntypedStorage

from torchspill.memory.paged.storage import PagedStorage, Pin


@dataclass(eq=False)
class _Loan:
    pin: Pin
    borrowed: dict[PagedStorage, weakref.ref[UntypedStorage]]

    def is_over(self) -> bool:
        if self.pin.work is not None and self.pin.work.is_completed():
            return True
        # A collective whose handle was dropped still runs, and holds its tensors until it ends.
        return self.pin.work is None and all(borrowed() is None for borrowed in self.borrowed.values())


class Loans:
    """A loan ends when its collective has completed, or when the last tensor on its memory has gone."""

    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def __bool__(self) -> bool:
        return bool(self._loans)

    def take_if_borrowed(self, pin: Pin) -> bool:
        """Drops the pin's own references to its storages, and keeps the pin if others remain."""
        lent = [storage for storage, real in pin.storages.items() if real is not storage.outside()]
        loan = _Loan(pin, {storage: weakref.ref(pin.storages[storage]) for storage in lent})
        pin.storages.clear()
        if not pin.blocks or loan.is_over():
            return False
        self._loans.append(loan)
        return True

    def lent(self, storage: PagedStorage) -> UntypedStorage | None:
        """The real storage that is out on loan for the whole of ``storage``, if there is one."""
        for loan in self._loans:
            real = loan.borrowed[storage]() if storage in loan.borrowed and loan.pin.work is None else None
            if real is not None and all(block in loan.pin.blocks for block in storage.blocks):
                return real
        return None

    def ended(self) -> Iterator[Pin]:
        for loan in [loan for loan in self._loans if loan.is_over()]:
            self._loans.remove(loan)
            yield loan.pin

    def wait_for_oldest_collective(self) -> bool:
        """Every rank has issued it or will, so this cannot deadlock. A send or a receive could."""
        for loan in self._loans:
            if loan.pin.work is not None and loan.pin.can_wait:
                loan.pin.work.wait()
                loan.pin.work, loan.borrowed = None, {}
                return True
        return False
