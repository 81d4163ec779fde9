"""The storage behind paged tensors, and what it needs from the pager.

Note [Where the values are]
A PagedStorage stands for one torch storage, and all of its views share it. Its values are in one place:

- *In place*, in the ordinary storage that it came in, while everything fits. See Note [In place].
- In *blocks*, after that. Each block is FREE (never written: zeros), on disk, or in memory. A block in
  memory is *dirty* when it is newer than its copy on disk. It is *pinned* (COMPUTE) while it is in use.
- In an *ordinary* storage, while an unpaged tensor or array shares the bytes. Copying them into blocks
  would silently break that aliasing, and would free nothing. They are paged when the last alias goes.
- Behind its *window*, while someone holds the storage that a saver was given. A window has one address for
  life. It shows the spill file or, for a storage that is in place, is its ordinary memory.

On a GPU, ops use *frames*, which cache blocks. A block that an op has written is only in its frame, until
it is downloaded. A window then serves only the saver, until the next op.

Blocks may be behind the program by some deferred ops. See Note [Deferred ops].

Note [Alignment]
Matrix-vector kernels round differently when a matrix is not aligned, as weights mapped from a file often
are not. So wherever a storage's bytes go, their address stays the same modulo ALIGNMENT.
CUDA chooses its kernels by alignment too, up to that of its allocator.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill.errors import TorchspillError
from torchspill.memory.stateful.blocks import Backing, Block, Frame, Kind, Label, Mode
from torchspill.memory.stateful.layout import Layout

if TYPE_CHECKING:
    from torchspill.memory.paged.deferral import Deferrals, DeferredOp
    from torchspill.memory.paged.norms import Norms

# Paging anything smaller than a page cannot save memory.
SMALLEST_PAGED_BYTES = PAGE
_MOST_REALS = 8
ALIGNMENT, _GPU_ALIGNMENT = 64, 512


def lead_of(address: int, device: torch.device) -> int:
    return address % (ALIGNMENT if device == private.CPU else _GPU_ALIGNMENT)


class Anchor:
    """Lives as long as any of a storage's wrappers, and holds what refers back to the storage."""

    __slots__ = ("__weakref__", "last", "window")

    def __init__(self, window: UntypedStorage | None) -> None:
        # The last op that was deferred on the storage.
        self.last: DeferredOp | None = None
        self.window = window


class PagedStorage:
    """See Note [Where the values are]."""

    def __init__(self, pager: "Pager", backing: Backing, ordinary: UntypedStorage | None = None) -> None:
        self.pager = pager
        self.backing = backing
        self.blocks: list[Block] = []
        self.ordinary = ordinary
        # While it is in place: ordinary tensors over it, by layout, and how it is counted.
        self.reals: dict[tuple[Any, ...], Tensor] | None = None
        self.counted = (0, 0, Kind.TEMPORARY)
        # The ordinary storage is a file's or another process's memory too, so it is never paged.
        self.stays_shared = False
        # Those that gave out its ordinary memory's address. It stays until they go, or until the next op.
        self.addressed_by: weakref.WeakValueDictionary[int, Tensor] | None = None
        # The real storage while manager.resident() holds this one, and the wrappers that point at it.
        self.resident: UntypedStorage | None = None
        self.repointed: weakref.WeakValueDictionary[int, Tensor] | None = None
        self._placeholder: weakref.ref[UntypedStorage] | None = None
        self._anchor: weakref.ref[Anchor] | None = None
        self._window: weakref.ref[UntypedStorage] | None = None

    def __del__(self) -> None:
        self.pager.forget(self)

    @property
    def nbytes(self) -> int:
        return self.backing.nbytes

    @property
    def label(self) -> Label:
        return self.backing.label

    @property
    def device(self) -> torch.device:
        return self.backing.device

    @property
    def on_gpu(self) -> bool:
        return self.backing.on_gpu

    def parts(self, start: int, stop: int) -> list[tuple[Block, int, int]]:
        """Each block that holds some of bytes ``start`` to ``stop``, and which of them."""
        if start == stop:
            return []
        first, last = ((self.backing.lead + at) // self.pager.block_bytes for at in (start, stop - 1))
        blocks = self.blocks[first : last + 1]
        return [(b, max(start, b.byte_range[0]), min(stop, b.byte_range[1])) for b in blocks]

    def check_alive(self) -> None:
        if not self.backing.alive:
            raise TorchspillError(
                f"The {self.label} was dropped by manager.close(discard=True). "
                "Use manager.close() to keep the values."
            )

    def is_pinned(self) -> bool:
        return any(block.pins or (block.frame is not None and block.frame.pins) for block in self.blocks)

    def is_at_hand(self) -> bool:
        """Whether some of it is where it computes."""
        if self.on_gpu:
            return any(block.frame is not None for block in self.blocks)
        return self.backing.blocks_in_memory > 0

    def outside(self) -> UntypedStorage | None:
        """The real storage, if the values are not in blocks."""
        if self.ordinary is not None or self._window is None or self.on_gpu:
            return self.ordinary
        return self.held_window()

    def is_aliased(self) -> bool:
        """Whether anything else may use its ordinary memory."""
        if self.reals:
            self.reals.clear()
        if self.addressed_by or private.storage_is_held(self, "ordinary"):
            return True
        return self.lives_in_its_window() and self.held_window() is not None

    def is_shared(self) -> bool:
        """Whether something keeps it from being paged."""
        return self.ordinary is not None and (self.reals is None or self.is_aliased())

    def lives_in_its_window(self) -> bool:
        window = self.backing.window
        return window is not None and getattr(self.ordinary, "owner", None) is window

    def real_for(self, wrapper: Tensor) -> Tensor | None:
        """An ordinary tensor that a kernel can take in the wrapper's place. None unless this is in place."""
        if (reals := self.reals) is None:
            return None
        # Autograd is off in a kernel, but some look at requires_grad to choose how they multiply.
        flags = wrapper.requires_grad, wrapper.is_inference()
        key = (wrapper.shape, wrapper.stride(), wrapper.storage_offset(), wrapper.dtype, flags)
        real = reals.get(key)
        if wrapper.is_neg():
            return None
        if real is None and not wrapper.is_complex() and (ordinary := self.ordinary) is not None:
            # Holding ``ordinary`` keeps it from moving, unless another thread had already begun.
            if self.reals is not reals:
                return None
            if len(reals) >= _MOST_REALS:
                reals.clear()
            self.addressed_by = None
            with torch.inference_mode(wrapper.is_inference()):
                real = reals[key] = Layout.of(wrapper).over(ordinary).requires_grad_(wrapper.requires_grad)
        return real

    def cache(self, tensor: Tensor) -> None:
        """Saves ``real_for`` the making of one like it."""
        if self.reals is not None and not tensor.is_complex() and not tensor.is_inference():
            key = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, (False, False))
            self.reals[key] = private.get_data(tensor)

    def window_storage(self) -> UntypedStorage:
        """One object for life, as torch's storages are: savers and caches go by its identity."""
        if (real := self._intact_window()) is None:
            window = self.backing.window
            assert window is not None
            address = window.address + self.backing.lead
            real = self.real_storage(address, self.nbytes, window, private.CPU)
            self._window = weakref.ref(real)
        if (anchor := self.anchor()) is not None:
            anchor.window = real
        return real

    def held_window(self) -> UntypedStorage | None:
        if not self.backing.exposed or self._intact_window() is None:
            return None
        anchor = self.anchor()
        is_idle = (
            anchor is not None and anchor.window is not None and not private.storage_is_held(anchor, "window")
        )
        return None if is_idle else self._intact_window()

    def _intact_window(self) -> UntypedStorage | None:
        """Pickling for another process moves it to shared memory, and then it is only a copy."""
        real, window = None if self._window is None else self._window(), self.backing.window
        if real is None:
            return None
        if window is not None and (real.data_ptr(), real.nbytes()) == (
            window.address + self.backing.lead,
            self.nbytes,
        ):
            return real
        self.drop_window_storage()
        return None

    def drop_window_storage(self) -> None:
        self._window = None
        if (anchor := self.anchor()) is not None:
            anchor.window = None

    def is_out_of_reach(self) -> bool:
        """Whether only ops can touch the values: no alias, saver or collective has their address."""
        return (
            self.outside() is None and self.repointed is None and self.backing.alive and not self.is_pinned()
        )

    def has_wrappers(self) -> bool:
        return self.anchor() is not None

    def anchor(self) -> Anchor | None:
        return None if self._anchor is None else self._anchor()

    def last_deferred(self) -> "DeferredOp | None":
        """The last of the ops that are waiting on it."""
        anchor = self.anchor()
        return None if anchor is None or anchor.last is None or anchor.last.done else anchor.last

    def real_storage(
        self, address: int, nbytes: int, owner: object, device: torch.device | None = None
    ) -> UntypedStorage:
        """A torch storage that leads back to this one."""
        storage = private.storage_at(address, nbytes, owner, device or self.device)
        storage.paged = self  # type: ignore[attr-defined]
        return storage

    def shell(self, layout: Layout) -> Tensor:
        """A tensor with no bytes, whose storage leads back here.

        Because the link is on the storage, it follows views, ``detach``, ``set_`` and ``.data =``.
        """
        placeholder = None if self._placeholder is None else self._placeholder()
        if placeholder is None or placeholder.nbytes() != self.nbytes:
            anchor = self.anchor() or Anchor(self._intact_window())
            placeholder = self.real_storage(0, self.nbytes, anchor)
            self._anchor = weakref.ref(anchor)
            self._placeholder = weakref.ref(placeholder)
        shell = layout.over(placeholder)
        private.forbid_data_pointer(shell)
        return shell

    def repoint(self, wrapper: Tensor, real: UntypedStorage) -> None:
        """Gives a wrapper a real address, which C++ code can see, until ``recall``."""
        real.paged = self  # type: ignore[attr-defined]
        if real is not self._intact_window() and (anchor := self.anchor()) is not None:
            real.anchor = anchor  # type: ignore[attr-defined]
        with torch.inference_mode(wrapper.is_inference()):
            private.set_data(wrapper, Layout.of(wrapper).over(real))
        if self.repointed is None:
            self.repointed = weakref.WeakValueDictionary()
        self.repointed[id(wrapper)] = wrapper

    def recall(self) -> None:
        repointed, self.repointed = self.repointed, None
        for wrapper in [] if repointed is None else list(repointed.values()):
            if getattr(private.own_storage(wrapper), "paged", None) is self:
                with torch.inference_mode(wrapper.is_inference()):
                    private.set_data(wrapper, self.shell(Layout.of(wrapper)))
        if self.ordinary is not None:
            for name in ("paged", "anchor"):
                vars(self.ordinary).pop(name, None)


def storage_of(wrapper: Tensor) -> PagedStorage:
    return private.own_storage(wrapper).paged  # type: ignore[attr-defined,no-any-return]


def temporary_of(storage: PagedStorage) -> Label:
    return Label(Kind.TEMPORARY, storage.label.name)


def empty_storage(nbytes: int, aligned_like: int, device: torch.device = private.CPU) -> UntypedStorage:
    """An ordinary storage whose address is aligned as the given one is."""
    lead = lead_of(aligned_like, device)
    storage = UntypedStorage(lead + nbytes, device=device)
    if lead:
        storage = storage[lead:]
        storage.owner = None  # type: ignore[attr-defined]  # Like the other storages that are made here.
    return storage


class Span(NamedTuple):
    """Bytes ``start`` to ``stop`` of a storage."""

    storage: PagedStorage
    start: int
    stop: int
    mode: Mode


@dataclass(eq=False, slots=True)
class Pin:
    """Blocks that are held in memory, and real storages over them."""

    blocks: dict[Block, Mode]
    storages: dict[PagedStorage, UntypedStorage] = field(default_factory=dict)
    # Of each storage on a GPU: all of its blocks, and the frame that holds those in use.
    wholes: dict[Backing, list[Block]] = field(default_factory=dict)
    frames: dict[Backing, Frame] = field(default_factory=dict)
    # Blocks whose read was skipped: they hold nothing until the op has succeeded.
    unread: list[Block] = field(default_factory=list)
    # The collective that is still using the blocks, and whether waiting for it is safe.
    work: Any = None
    can_wait: bool = False

    def part_for(self, storage: PagedStorage) -> "Pin":
        """So that each storage can be let go by itself."""
        backing = storage.backing
        return Pin(
            {block: self.blocks[block] for block in storage.blocks if block in self.blocks},
            {storage: self.storages[storage]},
            {backing: self.wholes[backing]} if backing in self.wholes else {},
            {backing: self.frames[backing]} if backing in self.frames else {},
        )


class Pager(Protocol):
    """What a paged tensor needs from its manager. Callers hold ``exclusive()``, except for ``forget``."""

    block_bytes: int
    closed: bool
    in_forward: bool
    deferrals: "Deferrals"
    norms: "Norms"

    def exclusive(self) -> AbstractContextManager[Any]:
        """The lock on all of the pager's storages."""

    def prepare(self) -> None:
        """Does the work that has come up since the last op, and raises the errors of background threads."""

    def tidy(self) -> None:
        """Frees what has died."""

    def is_spilling(self) -> bool:
        """Whether a model has run, and some blocks have had to leave the device that computes."""

    def serves(self, device: torch.device) -> bool:
        """Whether it can page a tensor on this device. It takes the first GPU that it is asked about."""

    def already_serves(self, device: torch.device) -> bool: ...

    def relieve_gpu(self) -> bool:
        """Evicts, after an out-of-memory error. False if nothing could go."""

    def limit_on(self, device: torch.device) -> int: ...

    def has_room_for(self, nbytes: int, device: torch.device) -> bool:
        """Whether a storage of this size could be pinned, with room left for ops to run beside it."""

    def note_progress(self) -> None:
        """What follows must not be cut short by a second Ctrl-C, unless it hangs."""

    def note_write(self, storage: PagedStorage) -> None:
        """The program has changed the storage, whether or not the op has run."""

    def pin(self, op: str, spans: Sequence[Span]) -> Pin:
        """Brings the spans into memory, and holds them there. It runs no deferred op."""

    def unpin(self, pin: Pin, succeeded: bool) -> None:
        """Lets them go, as soon as nothing refers to the pin's storages."""

    def create(
        self, nbytes: int, label: Label, lead: int = 0, device: torch.device = private.CPU
    ) -> PagedStorage:
        """A storage of zeros."""

    def clear(self, storage: PagedStorage) -> None:
        """Makes a storage zeros again, by dropping its blocks' contents."""

    def adopt(self, storage: UntypedStorage, label: Label) -> PagedStorage:
        """Takes an ordinary storage, to be paged once no other tensor shares it."""

    def page_if_unshared(self, storage: PagedStorage) -> None:
        """Pages an adopted storage now, if it can be."""

    def relabel(self, storage: PagedStorage, label: Label) -> None: ...

    def share(self, storage: PagedStorage, *, on_disk: bool) -> UntypedStorage:
        """A real storage that aliases this one for as long as a tensor uses it."""

    def copy_out(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        """A copy of some bytes. It needs no room in the budget, so it works on a full disk."""

    def read(self, storage: PagedStorage, start: int, stop: int) -> UntypedStorage:
        """Like ``copy_out``, but as a step of the schedule."""

    def resizable(self, storage: PagedStorage) -> UntypedStorage:
        """Like ``share``, in memory that can grow unless an alias prevents it."""

    def note_size(self, storage: PagedStorage) -> None:
        """Its ordinary memory has grown."""

    def note_hit(self, result_bytes: int) -> bool:
        """Whether an op may run in place, and keep results of this size. It needs no lock."""

    def keep_in_place(self, tensor: Tensor, label: Label) -> PagedStorage | None:
        """Like ``adopt``, for a new tensor, if there is room to leave it where it is. It needs no lock."""

    def forget(self, storage: PagedStorage) -> None:
        """Queues a dead storage to be freed. Safe on any thread, at any moment."""
