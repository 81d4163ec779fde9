"""The storage behind paged tensors.

Note [Where the values are]
A PagedStorage stands for one torch storage, and all of its views share it. Its ``place`` is one of:

- IN_PLACE, in the ordinary storage that it came in, if all fits or it is small. See Note [In place].
- SHARED, in an ordinary storage, while an unpaged tensor or array shares the bytes. Copying them into blocks
  would silently break that aliasing, and would free nothing. They are paged when the last alias goes.
- BLOCKS. Each block is FREE (never written: zeros), on disk, or in memory. A block in memory is *dirty* when
  it is newer than its copy on disk. It is *pinned* (COMPUTE) while it is in use.
- MAPPED, in blocks that are all on disk, from when a saver is given its *window* until the next op. Raw
  writes may arrive through that, and ops use it while the saver holds it. A window has one address for life.
  For a storage that is in place, it is the ordinary memory.
- GONE, once it has died or been discarded.

On a GPU, ops use *frames*, which cache blocks. A block that an op has written is only in its frame, until
it is downloaded. A window then serves only the saver.

Blocks may be behind the program by some deferred ops. See Note [Deferred ops].

Note [Alignment]
Matrix-vector kernels round differently when a matrix is not aligned, as weights mapped from a file often
are not. So wherever a storage's bytes go, their address stays the same modulo ALIGNMENT.
CUDA chooses its kernels by alignment too, up to that of its allocator.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._libc import PAGE
from torchspill.errors import TorchspillError
from torchspill.memory.stateful.blocks import Backing, Block, Kind, Label, Place
from torchspill.memory.stateful.layout import Layout

Owner = TypeVar("Owner")

# Paging anything smaller than a page cannot save memory.
SMALLEST_PAGED_BYTES = PAGE
_MOST_REALS = 8
ALIGNMENT, _GPU_ALIGNMENT = 64, 512
_LASTING = (Kind.PARAMETER, Kind.BUFFER, Kind.OPTIMIZER_STATE)
_NO_ADDRESS = (
    "Cannot access data pointer of a paged tensor. Run this inside `with manager.resident(tensor):`."
)


def lead_of(address: int, device: torch.device) -> int:
    return address % (ALIGNMENT if device == private.CPU else _GPU_ALIGNMENT)


def shift_for(lead: int) -> int:
    """What aligns a storage with this lead on a GPU, as a new one would be."""
    return -lead % _GPU_ALIGNMENT


class Anchor:
    """Lives as long as any of a storage's wrappers, and holds what refers back to the storage."""

    __slots__ = ("__weakref__", "last", "window")

    def __init__(self, window: UntypedStorage | None) -> None:
        # The last op that was deferred on the storage.
        self.last: Any = None
        self.window = window


class PagedStorage(Generic[Owner]):
    """``pager`` is for the layers above. ``on_death`` may be called on any thread, at any moment."""

    __slots__ = (
        "__weakref__",
        "_anchor",
        "_on_death",
        "_placeholder",
        "_window",
        "addressed_by",
        "backing",
        "blocks",
        "counted",
        "is_as_shown",
        "ordinary",
        "pager",
        "reals",
        "repointed",
        "resident",
        "stays_shared",
    )

    def __init__(
        self,
        pager: Owner,
        on_death: Callable[["PagedStorage"], None],
        backing: Backing,
        ordinary: UntypedStorage | None = None,
    ) -> None:
        self.pager = pager
        self._on_death = on_death
        self.backing = backing
        backing.place = Place.BLOCKS if ordinary is None else Place.SHARED
        self.blocks: list[Block] = []
        self.ordinary = ordinary
        # While it is in place: ordinary tensors over it, by layout, and how it is counted.
        self.reals: dict[tuple[Any, ...], Tensor] | None = None
        self.counted = (0, 0, Kind.TEMPORARY)
        # The ordinary storage is a file's or another process's memory too, so it is never paged.
        self.stays_shared = False
        # Those that gave out its ordinary memory's address. It stays until they go, or until the next op.
        self.addressed_by: weakref.WeakValueDictionary[int, Tensor] | None = None
        # In place on a GPU: whether no op has used it since a saver was given a copy.
        self.is_as_shown = False
        # The real storage while manager.resident() holds this one, and the wrappers that point at it.
        self.resident: UntypedStorage | None = None
        self.repointed: weakref.WeakValueDictionary[int, Tensor] | None = None
        self._placeholder: weakref.ref[UntypedStorage] | None = None
        self._anchor: weakref.ref[Anchor] | None = None
        self._window: weakref.ref[UntypedStorage] | None = None

    def __del__(self) -> None:
        self._on_death(self)

    # --- Changes of place. The other is Backing.unmap. ---

    def enter_place(self, counted: tuple[int, int, Kind]) -> None:
        self.backing.place, self.counted, self.reals = Place.IN_PLACE, counted, {}

    def leave_place(self) -> None:
        assert self.reals is not None
        self.reals.clear()
        self.backing.place, self.reals, self.is_as_shown = Place.SHARED, None, False

    def move_to_blocks(self, blocks: list[Block]) -> None:
        self.backing.place, self.blocks, self.ordinary = Place.BLOCKS, blocks, None

    def move_to_ordinary(self, values: UntypedStorage) -> None:
        self.backing.place, self.blocks, self.ordinary = Place.SHARED, [], values

    def map(self) -> None:
        self.backing.place = Place.MAPPED

    def drop(self) -> None:
        self.backing.place, self.blocks, self.ordinary = Place.GONE, [], None

    # --- What it is ---

    @property
    def place(self) -> Place:
        return self.backing.place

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

    def blocks_over(self, start: int, stop: int) -> list[Block]:
        """Those that hold some of bytes ``start`` to ``stop``."""
        blocks, lead = self.blocks, self.backing.lead
        if start == stop or len(blocks) < 2:
            return [] if start == stop else blocks
        return blocks[(lead + start) // blocks[0].size : (lead + stop - 1) // blocks[0].size + 1]

    def parts(self, start: int, stop: int) -> list[tuple[Block, int, int]]:
        """Each of ``blocks_over``, and which of the bytes it holds."""
        blocks = self.blocks_over(start, stop)
        return [(b, max(start, b.byte_range[0]), min(stop, b.byte_range[1])) for b in blocks]

    def check_alive(self) -> None:
        if self.backing.place is Place.GONE:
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
        backing = self.backing
        return self.held_window() if backing.place is Place.MAPPED and not backing.on_gpu else self.ordinary

    def is_aliased(self) -> bool:
        """Whether anything else may use its ordinary memory."""
        if self.reals:
            self.reals.clear()
        if self.addressed_by or private.storage_is_held(self, "ordinary"):
            return True
        return self.lives_in_its_window() and self.held_window() is not None

    def is_shared(self) -> bool:
        """Whether something keeps it from being paged."""
        return self.place is Place.SHARED or (self.place is Place.IN_PLACE and self.is_aliased())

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
            self.addressed_by, self.is_as_shown = None, False
            # No signal waits here. A guard that Ctrl-C cuts short resets the grad mode when it is freed.
            is_another_mode = wrapper.is_inference() != torch.is_inference_mode_enabled()
            with (
                torch.inference_mode(wrapper.is_inference()) if is_another_mode else contextlib.nullcontext()
            ):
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
        if not (self.place is Place.MAPPED or self.lives_in_its_window()) or self._intact_window() is None:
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
        place = self.backing.place
        is_in_blocks = place is Place.BLOCKS or (place is Place.MAPPED and self.outside() is None)
        return is_in_blocks and self.repointed is None and not self.is_pinned()

    def has_wrappers(self) -> bool:
        return self.anchor() is not None

    def anchor(self) -> Anchor | None:
        return None if self._anchor is None else self._anchor()

    def last_deferred(self) -> Any:
        """The last of the ops that are waiting on it, if any."""
        anchor = None if self._anchor is None else self._anchor()
        return None if anchor is None or anchor.last is None or anchor.last.done else anchor.last

    def note_addressed_by(self, wrapper: Tensor) -> None:
        self.reals = self.reals and {}  # So that the next op is noticed.
        self.addressed_by = self.addressed_by or weakref.WeakValueDictionary()
        self.addressed_by[id(wrapper)] = wrapper

    def real_storage(
        self, address: int, nbytes: int, owner: object, device: torch.device | None = None
    ) -> UntypedStorage:
        """A torch storage that leads back to this one."""
        storage = private.storage_at(address, nbytes, owner, device or self.backing.device)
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
            if self.backing.on_gpu:
                self.forbid_const_pointers()
        shell = layout.over(placeholder)
        private.forbid_data_pointer(shell)
        return shell

    def forbid_const_pointers(self) -> None:
        """Only CUDA builds can. DDP and autograd ask for those of what may be a gradient, to compare them."""
        is_guarded = self.backing.on_gpu and self.label.kind in _LASTING
        if is_guarded and self._placeholder is not None and (placeholder := self._placeholder()) is not None:
            private.forbid_any_pointer(placeholder, _NO_ADDRESS)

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
