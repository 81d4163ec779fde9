"""What need not move is not copied, cut into blocks or scheduled.

Note [In place]
Such a storage stays in the ordinary memory that it came in, and is only counted. An op runs on cached
ordinary tensors over that memory, with no lock. Those are aliases, and what has an alias is never moved.

At first everything stays. Once the count has passed the budget, only what is no larger than ``largest`` does,
since moving a norm or an adapter costs the host as much as moving a layer. Those have a share of the budget.
Whenever they outgrow it, ``largest`` falls. It goes by size alone, so that a weight's gradient and optimizer
state stay or move with it.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._sizes import MIB
from torchspill.memory.pager.cache import Cache
from torchspill.memory.stateful import Ledger, TensorState
from torchspill.memory.stateful.blocks import Kind, Place
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

_LARGEST_IN_A_BUDGET, _SHARES_IN_A_BUDGET = 256, 4
_NEGLIGIBLE_IN_A_BUDGET = 16384


class InPlace:
    """The count for one device. Anything may die on any thread.

    ``limit`` is what it may reach with no lock. Beside blocks, that much has been set aside in their cache.
    """

    def __init__(self, cache: Cache[Any, Any], ledger: Ledger) -> None:
        self.cache = cache
        self._ledger = ledger
        self._booked = 0
        self.has_everything = True
        self.largest = 0
        self.limit = cache.target
        self.nbytes = self.peak_bytes = 0
        # While it has everything else: room that is kept for weights that are still in blocks.
        self.promised = 0
        self._bytes_by_kind = dict.fromkeys(Kind, 0)
        self._passes = 0
        # By the id of the ordinary storage, oldest first, and activations by their pass too.
        self.storages: dict[int, weakref.ref[PagedStorage]] = {}
        self.activations: dict[tuple[int, int], weakref.ref[Activation]] = {}

    # --- Its part of the budget. Callers hold the pager's lock. ---

    def book(self) -> None:
        """Brings the ledger and the cache up to date with the count."""
        if self.nbytes == self._booked <= self.limit and not self.has_everything:
            return
        nbytes = min(self.nbytes, self.limit)
        self._ledger.add(self.cache.tier, TensorState.HOLD, nbytes - self._booked)
        self._booked = nbytes
        if self.has_everything:
            self.cache.set_aside(min(self.peak_bytes, self.limit))  # So that its own peak is right.
            self.cache.set_aside(nbytes)

    @property
    def leaving_bytes(self) -> int:
        """What the cache does not know of, as it is on its way to blocks."""
        return max(self.nbytes - self.cache.bytes_set_aside, 0)

    @property
    def negligible_bytes(self) -> int:
        """A model's result that is no larger, such as an adapter's cast, is counted only if it is saved."""
        return min(self.cache.capacity // _NEGLIGIBLE_IN_A_BUDGET, MIB)

    def begin_pass(self) -> None:
        self._passes += 1
        if not self.has_everything:
            self._set_limit(min(self.peak_bytes, self.limit))
            self.peak_bytes = self.nbytes

    def needs_narrowing(self) -> bool:
        if self.has_everything:
            self.limit = self.cache.target - self.promised
            return self.nbytes > self.limit
        return self.limit > self.cache.capacity // _SHARES_IN_A_BUDGET

    def narrow(self, at_most: int = sys.maxsize) -> list[weakref.ref[PagedStorage]]:
        """Lowers ``largest``. Returns the storages that have to leave."""
        self.book()
        capacity, sizes = self.cache.capacity, [storage.nbytes for storage in self.live_storages()]
        largest = capacity // _LARGEST_IN_A_BUDGET if self.has_everything else self.largest // 2
        largest = min(largest, at_most)
        while (staying := sum(size for size in sizes if size <= largest)) > capacity // _SHARES_IN_A_BUDGET:
            largest //= 2
        self.has_everything, self.largest, self.promised = False, largest, 0
        self._set_limit(staying)
        return [weakref.ref(storage) for storage in self.live_storages() if storage.nbytes > largest]

    def widen_for(self, nbytes: int) -> bool:
        """Sets aside room for one more that is small enough. False if that would pass the share."""
        limit = self.nbytes + nbytes
        if limit > self.cache.capacity // _SHARES_IN_A_BUDGET or not self.cache.make_room(limit - self.limit):
            return False
        self._set_limit(limit)
        return True

    def _set_limit(self, limit: int) -> None:
        self.limit = limit
        self.cache.set_aside(limit)
        self.book()

    # --- The count ---

    def has_room_for(self, nbytes: int) -> bool:
        return (self.has_everything or nbytes <= self.largest) and self.nbytes + nbytes <= self.limit

    def charge(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self.peak_bytes:
            self.peak_bytes = self.nbytes

    def add(self, storage: PagedStorage) -> None:
        assert storage.ordinary is not None
        key, nbytes = private.storage_id(storage.ordinary), storage.backing.nbytes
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

    def counted_ids(self) -> set[int]:
        """Of the ordinary storages."""
        return {*self.storages, *(key for key, _ in list(self.activations))}

    def keep_activation(
        self, tensor: Tensor, ordinary: UntypedStorage, base: Tensor | None
    ) -> "Activation | None":
        """None if there is no room. While ``base`` lives it may be a data set, so only the slice counts."""
        # Each pass has its own, or one graph that is kept would keep what later ones save of the storage.
        key, whole = (private.storage_id(ordinary), self._passes), ordinary.nbytes()
        activation, owner = self.activations[key]() if key in self.activations else None, self.find(ordinary)
        uncounted = 0 if owner is not None else whole - (0 if activation is None else activation.nbytes)
        nbytes = uncounted if base is None else min(tensor.nbytes, uncounted)
        if owner is None and not (self.has_everything and self.has_room_for(nbytes)):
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

    __slots__ = (
        "__weakref__",
        "_anchor",
        "_count",
        "_key",
        "base",
        "layouts",
        "nbytes",
        "owner",
        "storage",
        "tensors",
    )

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
        # With the anchor, as a wrapper would have it, or the values could be taken for dead.
        self.storage, self._anchor = storage, storage.anchor()
        for tensor in self.tensors:
            private.set_data(tensor, torch.empty(0, device=tensor.device))
        self.uncount()
