"""While everything fits the budget, nothing has to move. So nothing is copied, cut into blocks or scheduled.

Note [In place]
Each storage stays in the ordinary memory that it came in, and is only counted. An op runs on cached ordinary
tensors over that memory, with no lock: those tensors are aliases, and a storage with an alias is never moved.
The first time that the count passes the budget, the pager moves everything into blocks, for good.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill.memory.stateful import Ledger, TensorState
from torchspill.memory.stateful.blocks import Kind, Place
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.host import HostTier


class InPlace:
    """The count. Anything may die on any thread."""

    def __init__(self, limit: int, ledger: Ledger, host: HostTier) -> None:
        self._ledger = ledger
        self._host = host
        self._booked = 0
        self.is_active = True
        self.limit = limit
        self.nbytes = self.peak_bytes = 0
        self._bytes_by_kind = dict.fromkeys(Kind, 0)
        self.passes = 0
        # By the id of the ordinary storage, oldest first, and activations by their pass too.
        self.storages: dict[int, weakref.ref[PagedStorage]] = {}
        self.activations: dict[tuple[int, int], weakref.ref[Activation]] = {}

    def book(self) -> None:
        """Brings the ledger and the tier up to date with the count. Callers hold the pager's lock."""
        if change := (self.nbytes if self.is_active else 0) - self._booked:
            self._booked += change
            self._ledger.add(self._host.name, TensorState.HOLD, change)
            self._host.used_bytes += change
        self._host.peak_bytes = max(self._host.peak_bytes, self.peak_bytes)

    def end(self) -> None:
        """Nothing more comes in. What is still here is on its way to blocks, which have the whole budget."""
        self.is_active = False
        self.book()

    def has_room_for(self, nbytes: int) -> bool:
        return self.is_active and self.nbytes + nbytes + PAGE <= self.limit

    def charge(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self.peak_bytes:
            self.peak_bytes = self.nbytes

    def add(self, storage: PagedStorage) -> None:
        assert storage.ordinary is not None
        key, nbytes = private.storage_id(storage.ordinary), storage.backing.padded_bytes
        storage.enter_place((key, nbytes, kind := storage.backing.label.kind))
        self.storages[key] = weakref.ref(storage)
        self._bytes_by_kind[kind] += nbytes
        self.charge(nbytes)

    def remove(self, storage: PagedStorage) -> None:
        if storage.backing.place is Place.IN_PLACE:
            storage.leave_place()
            key, nbytes, kind = storage.counted
            del self.storages[key]
            self._bytes_by_kind[kind] -= nbytes
            self.nbytes -= nbytes

    @contextlib.contextmanager
    def taken_out(self, storage: PagedStorage) -> Iterator[None]:
        """No op can reach its memory meanwhile, so that may be replaced."""
        self.remove(storage)
        try:
            yield
        finally:
            self.add(storage)

    def note_kind(self, storage: PagedStorage) -> None:
        if storage.place is Place.IN_PLACE and storage.counted[2] is not storage.label.kind:
            self.remove(storage)
            self.add(storage)

    def bytes_by_kind(self) -> dict[Kind, int]:
        found = self._bytes_by_kind.copy()
        found[Kind.ACTIVATION] += self.activation_bytes()
        return found

    def find(self, ordinary: UntypedStorage) -> PagedStorage | None:
        reference = self.storages.get(private.storage_id(ordinary))
        return None if reference is None else reference()

    def keep_activation(
        self, tensor: Tensor, ordinary: UntypedStorage, base: Tensor | None
    ) -> "Activation | None":
        """None if there is no room. While ``base`` lives it may be a data set, so only the slice counts."""
        # Each pass has its own, or one graph that is kept would keep what later ones save of the storage.
        key, whole = (private.storage_id(ordinary), self.passes), ordinary.nbytes()
        activation, owner = self.activations[key]() if key in self.activations else None, self.find(ordinary)
        uncounted = 0 if owner is not None else whole - (0 if activation is None else activation.nbytes)
        nbytes = uncounted if base is None else min(tensor.nbytes, uncounted)
        if not self.has_room_for(nbytes):
            return None
        if activation is None:
            activation = Activation(self, key, tensor)
            activation.owner = owner
            self.activations[key] = reference = weakref.ref(activation)
            if base is not None and owner is None:
                activation.base = weakref.ref(base, functools.partial(self._count_whole, reference, whole))
        else:
            activation.tensors.append(tensor)
        activation.nbytes += nbytes
        self.charge(nbytes)
        return activation

    def _count_whole(self, reference: "weakref.ref[Activation]", whole: int, _: object) -> None:
        """If that passes the limit, the next op finds no room."""
        if (activation := reference()) is not None and activation.storage is None:
            self.nbytes += whole - activation.nbytes
            activation.nbytes = whole

    def live_storages(self) -> Iterator[PagedStorage]:
        return (s for reference in list(self.storages.values()) if (s := reference()) is not None)

    def live_activations(self) -> Iterator["Activation"]:
        return (a for reference in list(self.activations.values()) if (a := reference()) is not None)

    def aliased_storages(self) -> Iterator[PagedStorage]:
        """But for those that autograd holds, through our hooks."""
        saved = {activation.owner for activation in self.live_activations()}
        return (storage for storage in self.live_storages() if storage not in saved and storage.is_aliased())

    def activation_bytes(self) -> int:
        return self.nbytes - sum(self._bytes_by_kind.values())


class Activation:
    """What autograd has saved of one storage. Once that is paged, ``tensors`` keep only their versions."""

    __slots__ = ("__weakref__", "_count", "_key", "base", "layouts", "nbytes", "owner", "storage", "tensors")

    def __init__(self, count: InPlace, key: tuple[int, int] | None, tensor: Tensor) -> None:
        self._count = count
        self._key = key
        self.nbytes = 0
        self.tensors = [tensor]
        self.layouts: Sequence[Layout] = ()
        self.storage: PagedStorage | None = None
        # The storage that is in place and counts these bytes, if they are a weight's.
        self.owner: PagedStorage | None = None
        self.base: weakref.ref[Tensor] | None = None

    def uncount(self) -> None:
        if self._key:
            self._count.activations.pop(self._key, None)
            self._count.nbytes -= self.nbytes
            self._key, self.nbytes = None, 0

    __del__ = uncount

    def hand_to(self, storage: PagedStorage) -> None:
        self.layouts = [Layout.of(tensor) for tensor in self.tensors]
        self.storage = storage
        for tensor in self.tensors:
            private.set_data(tensor, torch.empty(0, device=tensor.device))
        self.uncount()
