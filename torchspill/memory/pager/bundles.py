"""Pages small activations together, as the host pays for each storage, however few its bytes.

One waits in its ordinary memory until two bundles' worth are waiting. The oldest are then copied end to end
into one storage. The backward pass reads that once, and cuts them out of the copy.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator

from torch import UntypedStorage

from torchspill import _torch as private
from torchspill._sizes import MIB, round_up
from torchspill.memory.stateful.storage import ALIGNMENT, PagedStorage
from torchspill.memory.tiers.host import copy_bytes

_LARGEST_BUNDLE = MIB
_FEWEST_IN_A_BUNDLE = 4
# The backward pass goes to and fro where two bundles meet.
_COPIES_KEPT = 2


class Bundle:
    __slots__ = ("__weakref__", "copy", "members", "storage")

    def __init__(self, storage: PagedStorage, members: list["Member"]) -> None:
        self.storage = storage
        self.members = [weakref.ref(member) for member in members]
        self.copy: UntypedStorage | None = None


class Member:
    """One saved storage. ``home`` is its ordinary memory, then a bundle or, if aliased, its own storage."""

    __slots__ = ("__weakref__", "home", "nbytes", "start")

    def __init__(self, ordinary: UntypedStorage) -> None:
        self.home: UntypedStorage | Bundle | PagedStorage = ordinary
        self.nbytes = ordinary.nbytes()
        self.start = 0


class Bundles:
    """Callers hold the pager's lock. Members may die on any thread."""

    def __init__(self, block_bytes: int) -> None:
        self._capacity = min(block_bytes, _LARGEST_BUNDLE)
        # By the id of the ordinary storage, oldest first.
        self._waiting: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        # Those that have died since the last count are in it.
        self.counted_bytes = 0
        self._sealed: weakref.WeakKeyDictionary[Bundle, None] = weakref.WeakKeyDictionary()
        self._copied: deque[weakref.ref[Bundle]] = deque()

    @property
    def waiting_bytes(self) -> int:
        return sum(member.nbytes for member in self._waiting.values())

    def recount(self) -> None:
        self.counted_bytes = self.waiting_bytes

    @property
    def is_full(self) -> bool:
        if self.counted_bytes >= 2 * self._capacity:
            self.recount()
        return self.counted_bytes >= 2 * self._capacity

    def add(self, ordinary: UntypedStorage) -> Member | None:
        """None unless it is small, and is memory that torch allocated on the CPU."""
        if ordinary.nbytes() > self._capacity // _FEWEST_IN_A_BUNDLE or not ordinary.resizable():
            return None
        if (member := self._waiting.get(key := private.storage_id(ordinary))) is None:
            member = self._waiting[key] = Member(ordinary)
            self.counted_bytes += member.nbytes
        return member

    def seal(self, adopt: Callable[[UntypedStorage], PagedStorage]) -> PagedStorage | None:
        """Bundles the oldest. None if there were none to bundle."""
        members, size = [], 0
        for key, member in list(self._waiting.items()):
            if size + member.nbytes > self._capacity:
                break
            del self._waiting[key]
            assert isinstance(member.home, UntypedStorage)
            is_as_saved = member.home.nbytes() == member.nbytes and not member.home.data_ptr() % ALIGNMENT
            if is_as_saved and member.home.resizable() and not private.storage_is_held(member, "home"):
                members.append(member)
                member.start, size = size, size + round_up(member.nbytes, ALIGNMENT)
            else:
                member.home = adopt(member.home)
        self.recount()
        if not members:
            return None
        # With few sizes, the pool of regions serves most bundles.
        joined = UntypedStorage(round_up(size, self._capacity // _FEWEST_IN_A_BUNDLE), device=private.CPU)
        for member in members:
            assert isinstance(member.home, UntypedStorage)
            copy_bytes(joined.data_ptr() + member.start, member.home.data_ptr(), member.nbytes)
        bundle = Bundle(adopt(joined), members)
        self._sealed[bundle] = None
        for member in members:
            member.home = bundle
        return bundle.storage

    def stragglers(self) -> Iterator[tuple[PagedStorage, Member]]:
        """Those that keep a bundle which is mostly dead, as a metric that was never detached would."""
        for bundle in list(self._sealed):
            members = [m for each in bundle.members if (m := each()) is not None and m.home is bundle]
            if sum(member.nbytes for member in members) <= bundle.storage.nbytes // 2:
                yield from ((bundle.storage, member) for member in members)

    def keep_copy(self, bundle: Bundle, copy: UntypedStorage) -> None:
        bundle.copy = copy
        self._copied.append(weakref.ref(bundle))
        if len(self._copied) > _COPIES_KEPT and (oldest := self._copied.popleft()()) is not None:
            oldest.copy = None
