"""The adapter: the only module that calls ``torch.cuda``.

It reaches that through ``torch.get_device_module``, so that the tests can run it over a simulated device.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill._sizes import format_size
from torchspill.errors import OptionError, TorchspillError

Stream: TypeAlias = Any
Event: TypeAlias = Any
Result = TypeVar("Result")

DEVICE_TYPE = "cuda"
_PINNED_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


def _cuda() -> Any:
    return torch.get_device_module(DEVICE_TYPE)


def is_available() -> bool:
    return bool(_cuda().is_available())


def is_gpu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


def device_at(index: int | None) -> torch.device:
    return torch.device(DEVICE_TYPE, index)  # type: ignore[arg-type]


def choose(index: int | None, asked: str) -> torch.device:
    """With no index, the current device. A rank that has not chosen one gets its own, as current."""
    cuda = _cuda()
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
    major, minor = _cuda().get_device_capability(device)
    return int(10 * major + minor)


def current_stream(device: torch.device) -> Stream:
    return _cuda().current_stream(device)


def on_stream(stream: Stream) -> AbstractContextManager[Any]:
    return _cuda().stream(stream)  # type: ignore[no-any-return]


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return _cuda().device(device)  # type: ignore[no-any-return]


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
    #: All that has ever been allocated, other than by ``Gpu.allocate``.
    turnover: int
    #: How many allocations have failed.
    failures: int


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int


class Gpu:
    """One device, with a stream for each direction of its link. Nothing here waits for the whole device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploads, self.downloads = _cuda().Stream(device), _cuda().Stream(device)
        self._allocated = 0

    def current_stream(self) -> Stream:
        if _cuda().is_current_stream_capturing():
            raise TorchspillError(
                "A paged tensor cannot be used in a CUDA graph, as its address changes. Run without CUDA "
                'graphs (for torch.compile, without mode="reduce-overhead"), or call manager.close() first.'
            )
        return current_stream(self.device)

    # --- Memory ---

    def allocate(self, nbytes: int) -> UntypedStorage:
        """From torch's allocator. Earlier kernels on the current stream may still be using the memory."""
        memory = UntypedStorage(nbytes, device=self.device)
        self._allocated += nbytes
        return memory

    def capacity(self) -> int:
        """All that this process can have: what is free, and what torch holds for it."""
        free, total = _cuda().mem_get_info(self.device)
        allowed = total * _cuda().get_per_process_memory_fraction(self.device)
        return int(min(free + _cuda().memory_reserved(self.device), allowed))

    def usage(self) -> Usage:
        stats = _cuda().memory_stats_as_nested_dict(self.device)
        counts = stats["allocated_bytes"]["all"]
        return Usage(
            counts["current"], counts["peak"], counts["allocated"] - self._allocated, stats["num_ooms"]
        )

    def pin(self, address: int, nbytes: int) -> None:
        """Not torch's own pinned memory, which rounds sizes up to a power of two."""
        with on_device(self.device):
            status = int(_cuda().cudart().cudaHostRegister(address, nbytes, _PINNED_FOR_EVERY_DEVICE))
        if status:
            # CUDA keeps the error for whichever kernel is launched next.
            with suppress(RuntimeError), private.without_dispatch():
                torch.ones(1, device=self.device)
            raise TorchspillError(
                f"CUDA could not pin {format_size(nbytes)} more of host memory (error {status}). "
                'Lower budget["cpu"], or raise the limit on locked memory (`ulimit -l`).'
            )

    def unpin(self, address: int) -> None:
        """CUDA may wait for the whole device, so this is not for the middle of a step."""
        _cuda().cudart().cudaHostUnregister(address)

    # --- Copies. Neither their memory nor their order is looked after here. ---

    def upload(self, copies: Iterable[Copy]) -> Event:
        return self._start(self.uploads, copies, self.device, private.CPU)

    def download(self, copies: Iterable[Copy]) -> Event:
        return self._start(self.downloads, copies, private.CPU, self.device)

    def _start(self, stream: Stream, copies: Iterable[Copy], to: torch.device, origin: torch.device) -> Event:
        with on_stream(stream), private.without_dispatch():
            for target, source, nbytes in copies:
                _bytes_at(target, nbytes, to).copy_(_bytes_at(source, nbytes, origin), non_blocking=True)
        return stream.record_event()

    def copy(self, copy: Copy, origin: torch.device) -> None:
        """To the device, on the current stream. Host memory has been read by the time that it returns."""
        with private.without_dispatch():
            _bytes_at(copy.target, copy.nbytes, self.device).copy_(
                _bytes_at(copy.source, copy.nbytes, origin)
            )

    def zero(self, address: int, nbytes: int) -> None:
        with private.without_dispatch():
            _bytes_at(address, nbytes, self.device).zero_()

    def finish_copies(self) -> None:
        self.uploads.synchronize()
        self.downloads.synchronize()


def _bytes_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    storage = private.storage_at(address, nbytes, device=device)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
