"""Names storages in a way that holds from one pass to the next, and finds them again by name."""

import itertools
import weakref
from collections.abc import Hashable

from torchspill.memory.stateful.blocks import Backing, Kind, Label
from torchspill.memory.stateful.storage import PagedStorage

_FLEETING = (Kind.ACTIVATION, Kind.TEMPORARY)


class Roles:
    """At most ``most_born`` storages of a kind are named by their order in one pass."""

    def __init__(self, most_born: int) -> None:
        self._storages: dict[Hashable, weakref.ref[PagedStorage]] = {}
        self._most_born = most_born
        self._is_in_a_pass = False
        self._serials = itertools.count()
        self._temporaries: list[Backing] = []
        self._activations: list[Backing] = []

    def assign(self, storage: PagedStorage, label: Label) -> None:
        """Activations and temporaries are named by their order of birth in the pass."""
        if label.role is None:
            born = self._activations if label.kind is Kind.ACTIVATION else self._temporaries
            if label.kind in _FLEETING and self._is_in_a_pass and len(born) < self._most_born:
                label = Label(label.kind, label.name, (label.kind, len(born)))
                born.append(storage.backing)
            else:
                label = label._replace(role=next(self._serials))
        if self.find(storage.backing.label.role) is storage:
            del self._storages[storage.backing.label.role]
        storage.backing.label = label
        self._storages[label.role] = weakref.ref(storage)

    def find(self, role: Hashable) -> PagedStorage | None:
        reference = self._storages.get(role)
        return None if reference is None else reference()

    def forget(self, role: Hashable) -> None:
        """Of a storage that has died, unless another has taken it."""
        if self.find(role) is None:
            self._storages.pop(role, None)

    def begin_pass(self, *, after_an_update: bool, after_an_unscheduled_pass: bool) -> None:
        """A temporary that outlives its pass gets a lasting name."""
        self._is_in_a_pass, ordinal = True, 0
        for backing in self._temporaries:
            if backing.label.kind is not Kind.TEMPORARY:
                continue
            if backing.alive and (storage := self.find(backing.label.role)) is not None:
                self.assign(storage, backing.label._replace(role=next(self._serials)))
            elif after_an_unscheduled_pass:
                # A first pass also makes the optimizer's state, which later passes will not count.
                backing.label = backing.label._replace(role=(Kind.TEMPORARY, ordinal))
                ordinal += 1
        self._temporaries.clear()
        if after_an_update or not any(backing.alive for backing in self._activations):
            self._activations.clear()

    def clear(self) -> None:
        self._temporaries.clear()
        self._activations.clear()
