"""Adopted storages that cannot be paged yet, because an ordinary tensor still shares them."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterator

from torch import UntypedStorage

from torchspill import _torch as private
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.stateful.storage import PagedStorage

_CHECKED_AT_EACH_END = 12


class SharedStorages:
    """Most aliases go within a few ops. Those that stay must not make every op slower."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[int, weakref.ref[PagedStorage]] = OrderedDict()
        self._older: Iterator[int] = iter(())
        self._activation_sizes: dict[int, tuple[bool, int]] = {}
        # Saved activations that the model also holds, such as a key-value cache, by whether on a GPU.
        self.activation_bytes = {False: 0, True: 0}

    def __iter__(self) -> Iterator[PagedStorage]:
        return self._live(list(self._waiting))

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, storage: PagedStorage) -> None:
        assert storage.ordinary is not None
        key = private.storage_id(storage.ordinary)
        self.remove(key)
        self._waiting[key] = weakref.ref(storage)

    def note_saved(self, storage: PagedStorage, nbytes: int) -> None:
        """Only what was saved of it counts: a batch may be a slice of a whole data set."""
        if storage.ordinary is not None and storage.label.kind is Kind.ACTIVATION:
            key = private.storage_id(storage.ordinary)
            _, before = self._activation_sizes.get(key, (False, 0))
            self._activation_sizes[key] = storage.on_gpu, (after := min(before + nbytes, storage.nbytes))
            self.activation_bytes[storage.on_gpu] += after - before

    def counted_bytes(self, storage: PagedStorage) -> int:
        key = None if storage.ordinary is None else private.storage_id(storage.ordinary)
        return self._activation_sizes[key][1] if key in self._activation_sizes else storage.nbytes

    def remove(self, key: int) -> None:
        self._waiting.pop(key, None)
        on_gpu, nbytes = self._activation_sizes.pop(key, (False, 0))
        self.activation_bytes[on_gpu] -= nbytes

    def find(self, ordinary: UntypedStorage) -> PagedStorage | None:
        key = private.storage_id(ordinary)
        return next(self._live([key]), None) if key in self._waiting else None

    def some(self) -> Iterator[PagedStorage]:
        """The newest, and the older ones in turn."""
        if len(self._waiting) <= 2 * _CHECKED_AT_EACH_END:
            return iter(self)
        older = list(itertools.islice(self._older, _CHECKED_AT_EACH_END))
        if not older:
            self._older = iter(list(self._waiting))
        newest = list(itertools.islice(reversed(self._waiting), _CHECKED_AT_EACH_END))
        return self._live(older + newest[::-1])

    def _live(self, keys: list[int]) -> Iterator[PagedStorage]:
        """Forgets, on the way, those that have died or been paged."""
        for key in keys:
            storage = self._waiting[key]() if key in self._waiting else None
            if storage is None or storage.ordinary is None or private.storage_id(storage.ordinary) != key:
                self.remove(key)
            else:
                yield storage
