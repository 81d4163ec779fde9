"""The units that are paged: blocks, in host memory or on disk, and the frames that hold them on a GPU."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._gpu import Fence, Stream, Ticket
from torchspill._libc import PAGE
from torchspill.errors import StateError
from torchspill.memory.stateful.ledger import Ledger
from torchspill.memory.stateful.state import TensorState
from torchspill.memory.stateful.tensor import StatefulTensor
from torchspill.memory.tiers.disk import DiskRegion
from torchspill.memory.tiers.history import Cargo
from torchspill.memory.tiers.host import HostRegion
from torchspill.memory.tiers.pinned import Piece
from torchspill.memory.tiers.sources import SourceRegion
from torchspill.memory.tiers.transfers import Transfer
from torchspill.memory.tiers.window import Window

NO_COPIES = Fence()


class Mode(IntEnum):
    """What an op does with bytes. OVERWRITE needs no read from disk. FREE is their death, in a schedule."""

    READ = 0
    WRITE = 1
    OVERWRITE = 2
    FREE = 3


class Place(Enum):
    """The one state of a storage. See Note [Where the values are]."""

    IN_PLACE = auto()
    SHARED = auto()
    BLOCKS = auto()
    MAPPED = auto()
    GONE = auto()


class Kind(Enum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    GRADIENT = "gradient"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATION = "activation"
    TEMPORARY = "temporary"

    __hash__ = object.__hash__


class Label(NamedTuple):
    """``name`` is for people. ``role`` is for the schedule; the pager makes one up where it is None."""

    kind: Kind
    name: str
    role: Hashable = None

    def __str__(self) -> str:
        if self.kind in (Kind.PARAMETER, Kind.BUFFER):
            return f"{self.kind.value} {self.name!r}"
        return f"{self.kind.value} of {self.name!r}"

    def cargo(self, verb: str, nbytes: int) -> Cargo:
        return Cargo(verb, self.kind.value, self.name, nbytes)


@dataclass(eq=False, slots=True)
class Backing:
    """What the blocks of one storage share. It outlives the storage until the pager has freed them."""

    label: Label
    nbytes: int
    # The bytes of the regions that come before the storage's first. See Note [Alignment].
    lead: int = 0
    device: torch.device = private.CPU
    place: Place = Place.BLOCKS
    # How far into their memory its frames begin, where the lead is only that of its copy on the host.
    shift: int = 0
    # Of its ordinary memory on a GPU: the stream on which that was taken in, and the last to use it.
    home: Stream | None = None
    stream: Stream | None = None
    # On the CPU, its blocks are parts of this. Those for a GPU have pinned pieces, and may hand one over.
    memory: HostRegion | Piece | None = None
    disk: DiskRegion | None = None
    # Where its first values came from, if that was the user's files. See Note [Sources].
    source: SourceRegion | None = None
    # Whether nothing has used it yet, so that it is as it was made: its source, or else zeros.
    is_unused: bool = False
    # Of a stack of experts, which ops use a few at a time: the size of its blocks. Otherwise 0.
    grain: int = 0
    # What lookups that left it on disk have cost, in bytes' worth of reading.
    looked_up: int = 0
    blocks_in_memory: int = 0
    window: Window | None = None
    # Norms that were taken ahead of time. Whatever may change the values drops them.
    norms: list[Any] | None = None
    on_gpu: bool = field(init=False)

    def __post_init__(self) -> None:
        self.on_gpu = self.device != private.CPU

    def unmap(self) -> None:
        """Its blocks are about to be used or freed, so the window no longer has the values."""
        if self.place is Place.MAPPED:
            self.place = Place.BLOCKS

    @property
    def alive(self) -> bool:
        return self.place is not Place.GONE

    @property
    def padded_bytes(self) -> int:
        return (self.lead + self.nbytes + PAGE - 1) & -PAGE

    @property
    def alignment(self) -> int:
        """An address that is aligned as the storage is, where it computes."""
        return self.lead + self.shift

    @property
    def address(self) -> int:
        """Of the storage's first byte, while any of its blocks is in memory."""
        return 0 if self.memory is None else self.memory.address + self.lead


class FileCopy(NamedTuple):
    """Where a block can be read from. Only a block's own part of the spill file is ever written."""

    region: DiskRegion | SourceRegion
    offset: int


class Block(StatefulTensor):
    """A page-aligned range of a storage: the unit that is fetched and evicted. Only its pager moves it."""

    def __init__(self, backing: Backing, index: int, start: int, size: int, ledger: Ledger) -> None:
        super().__init__(None, TensorState.FREE, ledger=ledger)
        self.backing = backing
        self.index = index
        self.start = start
        self.size = size
        # The same range, as bytes of the storage: without the lead and the padding.
        self.byte_range = (max(start - backing.lead, 0), min(start + size - backing.lead, backing.nbytes))
        self.pins = 0
        self.is_in_ram = False
        # Whether what is in RAM is newer than the copy.
        self.dirty = False
        self.copy: FileCopy | None = None
        self.transfer: Transfer | None = None
        # For a GPU: its host memory, the last copies to and from that, and the frame that has room for it.
        self.pieces: list[Piece] = []
        self.copies = NO_COPIES
        self.frame: Frame | None = None

    @property
    def role(self) -> Hashable:
        return self.backing.label.role, self.index

    def buffers(self) -> list[memoryview]:
        """Its host memory, in order."""
        if isinstance(memory := self.backing.memory, HostRegion):
            return [memory.buffer(self.start, self.size)]
        return [piece.buffer() for piece in self.pieces]

    def host_ranges(self) -> Iterator[tuple[int, int, int]]:
        """The storage's bytes in its host memory, as runs: the first byte, its address, and how many."""
        at, (start, stop) = self.start - self.backing.lead, self.byte_range
        if not self.pieces:
            yield start, self.backing.address + start, stop - start
        for piece in self.pieces:
            first, last = max(at, start), min(at + piece.nbytes, stop)
            if first < last:
                yield first, piece.address + first - at, last - first
            at += piece.nbytes

    def place(self, tier: str) -> None:
        self._enter(TensorState.COMPUTE if self.pins else TensorState.HOLD, tier, self.size)

    def enter(self, state: TensorState) -> None:
        """``trans_state``, unchecked, for one that is not FREE."""
        self._enter(state, self._tier, self._nbytes)

    def _required_payload(self, purpose: str) -> Tensor:
        raise StateError(f"{purpose}: a block's bytes are reached only through its paged tensor.")


class Frame(StatefulTensor):
    """GPU memory for a run of one storage's blocks. It is allocated and freed whole, and filled by the block.

    A block that is ``dirty`` here is nowhere else. See Note [Ordering on the GPU] for the streams and events.
    """

    TIER = "cuda"

    def __init__(
        self, blocks: list[Block], memory: UntypedStorage, address: int, stream: Stream, ledger: Ledger
    ) -> None:
        super().__init__(None, TensorState.FREE, ledger=ledger)
        self.blocks = blocks
        self.size = bytes_of(blocks)
        self.memory = memory
        # Where the storage's first byte is, or would be.
        self.address = address
        self.pins = 0
        self.filled: set[Block] = set()
        self.dirty: set[Block] = set()
        # The stream that it was allocated on, and the last to use it.
        self.home = self.stream = stream
        self.uploads: dict[Block, Ticket] = {}
        self.downloads: dict[Block, Ticket] = {}
        self._enter(TensorState.HOLD, self.TIER, self.size)

    def enter(self, state: TensorState) -> None:
        """``trans_state``, unchecked."""
        self._enter(state, self.TIER, self.size)

    def vacate(self) -> None:
        del self.memory
        self.set_null()


def bytes_of(run: list[Block]) -> int:
    return run[-1].start + run[-1].size - run[0].start
