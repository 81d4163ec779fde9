"""The adapter: the only module that calls ``torch.cuda``."""

import functools
import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import cuda

from torchspill import _torch as private
from torchspill.errors import OptionError, TorchspillError

Stream: TypeAlias = Any
Result = TypeVar("Result")

_PINNED_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable
_COPIES_FOR_EACH_THAT_IS_TIMED = 101  # A prime, so that it is not the same tensor in each layer.


def is_available() -> bool:
    return bool(cuda.is_available())


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def device_at(index: int | None) -> torch.device:
    return torch.device("cuda", index)  # type: ignore[arg-type]


def with_an_index(device: torch.device) -> torch.device:
    """As tensors on it give it."""
    if not is_gpu(device):
        return torch.device(device.type)
    return device_at(cuda.current_device()) if device.index is None else device


def choose(index: int | None, asked: str) -> torch.device:
    """With no index, the current device. A rank that has not chosen one gets its own, as current."""
    if not cuda.is_available():
        cause = "CUDA found no GPU" if torch.version.cuda else f"torch {torch.__version__} is a CPU build"
        raise OptionError(
            f"{asked} needs a GPU, and {cause}. Leave it out to compute on the CPU, or check `nvidia-smi` "
            "and install a CUDA build of torch."
        )
    count, rank = cuda.device_count(), os.environ.get("LOCAL_RANK", "")
    if index is not None and index >= count:
        raise OptionError(f"{asked} names GPU {index}, and the last one here is {count - 1}.")
    if index is None and rank.isdecimal() and cuda.current_device() == 0:
        cuda.set_device(int(rank) % count)
    return device_at(cuda.current_device() if index is None else index)


def architecture(device: torch.device | None = None) -> int:
    """10 x major + minor."""
    major, minor = cuda.get_device_capability(device)
    return int(10 * major + minor)


def current_stream(device: torch.device) -> Stream:
    """One object for each stream."""
    return _stream_with(private.current_stream_fields(device.index))


@functools.cache
def _stream_with(fields: tuple[int, int, int]) -> Stream:
    return cuda.Stream(**dict(zip(("stream_id", "device_index", "device_type"), fields, strict=True)))  # type: ignore[no-untyped-call]


def on_stream(stream: Stream) -> AbstractContextManager[Any]:
    return cuda.stream(stream)


def before_out_of_memory_errors(callback: Callable[[int], object]) -> None:
    """Only torch's own allocator tells of them."""
    if cuda.get_allocator_backend() == "native":
        private.before_out_of_memory_errors(callback)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return cuda.device(device)  # type: ignore[no-any-return]


def retry_out_of_memory(attempt: Callable[[], Result], relieve: Callable[[], bool]) -> Result:
    """For as long as ``relieve`` says that another attempt is worth making."""
    while True:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if not relieve():
                raise


class Usage(NamedTuple):
    """The bytes of all of this process's tensors on a device."""

    now: int
    peak: int
    #: What is free in segments that are partly in use, and so cannot be given back or joined.
    gaps: int
    #: How often a request could be met only by giving back the unused segments, if then.
    flushes: int
    #: All that has ever been allocated, other than by ``Gpu.allocate``. Not every allocator counts it.
    turnover: int | None


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int


class Ticket:
    """For some copies on a link. Its event is None once they are known to have ended."""

    __slots__ = ("event", "number", "waited")

    def __init__(self, event: Any, number: int, waited: dict[int, int]) -> None:
        self.event = event
        self.number = number
        # The link's: by a stream's id, the number of the last ticket that it has waited for.
        self.waited = waited

    def hold_up(self, stream: Stream) -> None:
        if self.event is not None and self.waited.get(id(stream), 0) < self.number:
            self.event.wait(stream)
            self.waited[id(stream)] = self.number

    def synchronize(self) -> None:
        """On any thread. An event that has been used again meanwhile only makes it wait longer."""
        if (event := self.event) is not None:
            event.synchronize()


class Fence(NamedTuple):
    """The last upload from some host memory, and the last download into it."""

    upload: Ticket | None = None
    download: Ticket | None = None

    def with_those_of(self, other: "Fence") -> "Fence":
        return Fence(*map(_later, self, other))

    def synchronize(self) -> None:
        for ticket in filter(None, self):
            ticket.synchronize()


def _later(one: Ticket | None, other: Ticket | None) -> Ticket | None:
    return other if one is None or (other is not None and other.number > one.number) else one


class Link:
    """One direction, whose copies end in order. Their memory, and other streams, are for its callers."""

    def __init__(self, device: torch.device, to: torch.device, origin: torch.device) -> None:
        self.stream: Stream = cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._to, self._origin = to, origin
        self._tickets: deque[Ticket] = deque()
        self._waited: dict[int, int] = {}
        self._started = 0
        self._timing: tuple[Any, Any, int] | None = None
        self._timed_bytes, self._timed_seconds = 0, 0.0

    def seconds_for(self, nbytes: int) -> float:
        """By the copies that have been timed."""
        self._note_timing()
        return nbytes * self._timed_seconds / max(self._timed_bytes, 1)

    def _note_timing(self) -> bool:
        """False if a copy is still being timed."""
        if self._timing is not None and self._timing[1].query():
            (began, ended, nbytes), self._timing = self._timing, None
            self._timed_seconds += began.elapsed_time(ended) / 1000
            self._timed_bytes += nbytes
        return self._timing is None

    def start(self, copies: list[Copy]) -> Ticket:
        is_timed = self._started % _COPIES_FOR_EACH_THAT_IS_TIMED == 0 and self._note_timing()
        began = self.stream.record_event(_timer()) if is_timed else None
        with self.stream, private.without_dispatch():
            for copy in copies:
                _copy(copy, self._to, self._origin)
        if began is not None:
            self._timing = began, self.stream.record_event(_timer()), sum(copy.nbytes for copy in copies)
        if self._tickets and self._tickets[0].event.query():
            oldest = self._tickets.popleft()
            event, oldest.event = oldest.event, None
        else:
            event = cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # A thread that waits for it sleeps.
        event.record(self.stream)
        self._started += 1
        self._tickets.append(ticket := Ticket(event, self._started, self._waited))
        return ticket


class Gpu:
    """One device, with a stream for each direction of its link. Nothing here waits for the whole device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploads, self.downloads = Link(device, device, private.CPU), Link(device, private.CPU, device)
        self._allocated = 0
        self._mark = cuda.Event()  # type: ignore[no-untyped-call]

    def is_current(self) -> bool:
        return bool(cuda.current_device() == self.device.index)

    def current_stream(self) -> Stream:
        if private.is_capturing():
            raise TorchspillError(
                "A paged tensor cannot be used in a CUDA graph, as its address changes. Run without CUDA "
                'graphs (for torch.compile, without mode="reduce-overhead"), or call manager.close() first.'
            )
        return current_stream(self.device)

    def link_seconds(self, uploaded: int, downloaded: int) -> float:
        """How long these bytes take, in the busier direction."""
        return max(self.uploads.seconds_for(uploaded), self.downloads.seconds_for(downloaded))

    def wait_stream(self, stream: Stream, other: Stream) -> None:
        """One event serves for all, as a wait goes by what the event marked when the wait was queued."""
        self._mark.record(other)
        self._mark.wait(stream)

    # --- Memory ---

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """From torch's allocator. Earlier kernels on the current stream may still be using the memory."""
        memory = torch.UntypedStorage(nbytes, device=self.device)
        self._allocated += nbytes
        return memory

    def capacity(self) -> int:
        """All that this process can have: what is free, and what torch holds for it."""
        free, total = cuda.mem_get_info(self.device)
        allowed = total * cuda.get_per_process_memory_fraction(self.device)
        return int(min(free + cuda.memory_reserved(self.device), allowed))

    def usage(self) -> Usage:
        stats = cuda.memory_stats_as_nested_dict(self.device)
        counts, gaps = stats["allocated_bytes"]["all"], stats["inactive_split_bytes"]["all"]["current"]
        turnover = counts["allocated"] - self._allocated if counts["allocated"] >= counts["peak"] else None
        return Usage(counts["current"], counts["peak"], gaps, stats["num_alloc_retries"], turnover)

    def pin(self, address: int, nbytes: int) -> bool:
        """Whether CUDA would. Not torch's own pinned memory, which rounds sizes up to a power of two."""
        with on_device(self.device):
            status = int(_runtime().cudaHostRegister(address, nbytes, _PINNED_FOR_EVERY_DEVICE))
        if status:
            # CUDA keeps the error for whichever kernel is launched next.
            with suppress(RuntimeError), private.without_dispatch():
                torch.ones(1, device=self.device)
        return not status

    def unpin(self, address: int) -> None:
        """CUDA may wait for the whole device, so this is not for the middle of a step."""
        _runtime().cudaHostUnregister(address)

    # --- On the current stream ---

    def copy(self, copy: Copy, origin: torch.device) -> None:
        """To the device. Pageable host memory has been read by the time that it returns."""
        with private.without_dispatch():
            _copy(copy, self.device, origin)

    def zero(self, address: int, nbytes: int) -> None:
        with private.without_dispatch():
            private.storage_at(address, nbytes, device=self.device).fill_(0)  # type: ignore[attr-defined]

    def finish_copies(self) -> None:
        self.uploads.stream.synchronize()
        self.downloads.stream.synchronize()


def _timer() -> Any:
    return cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _runtime() -> Any:
    return cuda.cudart()  # type: ignore[no-untyped-call]


def _copy(copy: Copy, to: torch.device, origin: torch.device) -> None:
    """Without blocking."""
    target, source, nbytes = copy
    private.storage_at(target, nbytes, None, to).copy_(private.storage_at(source, nbytes, None, origin), True)  # type: ignore[arg-type]
