"""Holds tensors in memory at real addresses, for ``manager.resident()``."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from torchspill.errors import TorchspillError
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.pager.leases import Lease
from torchspill.memory.stateful.blocks import Mode
from torchspill.memory.stateful.storage import PagedStorage


class Residence:
    """Each storage counts its holders, which may leave in any order and on any thread."""

    def __init__(self, pager: Lender) -> None:
        self._pager = pager
        self._leases: dict[PagedStorage, Lease] = {}
        self._holders: Counter[PagedStorage] = Counter()

    @contextmanager
    def holding(self, wrappers: Sequence[Tensor]) -> Iterator[None]:
        pager, storages = self._pager, list(dict.fromkeys(map(storage_of, wrappers)))
        for storage in storages:
            if storage.pager is not pager:
                raise TorchspillError(f"The {storage.label} belongs to another manager: use its resident().")
        held: list[PagedStorage] = []
        try:
            with pager.exclusive():
                self._bring_in([storage for storage in storages if storage not in self._leases])
                self._holders.update(held := storages)
                for wrapper in wrappers:
                    storage = storage_of(wrapper)
                    storage.repoint(wrapper, pager.share(storage, on_disk=False))
            yield
        finally:
            with pager.exclusive():
                for storage in held:
                    self._leave(storage)

    def _bring_in(self, storages: list[PagedStorage]) -> None:
        pager = self._pager
        pager.move_everything()  # Only blocks can be held within the budget, whatever comes.
        pager.prepare()
        # What is deferred needs room to run, which these are about to take.
        nbytes = pager.pinned_bytes + sum(storage.nbytes for storage in storages)
        if not all(pager.has_room_for(nbytes, storage.device) for storage in storages):
            pager.catch_up_all()
        pager.deferrals.catch_up(storages)
        lease = pager.lease("resident()", [(s, 0, s.nbytes, Mode.WRITE) for s in storages])
        lease.show_to_forks()
        for storage in storages:
            pager.note_write(storage)
            self._leases[storage], storage.resident = lease.part_for(storage), lease.storages[storage]

    def _leave(self, storage: PagedStorage) -> None:
        self._holders[storage] -= 1
        if not self._holders[storage]:
            del self._holders[storage]
            storage.resident = None
            storage.recall()
            self._pager.leases.let_go(self._leases.pop(storage), succeeded=True)
