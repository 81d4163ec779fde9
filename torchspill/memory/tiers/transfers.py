"""Copies between host memory and the disk, on background threads.

Each time that such a thread wakes, it takes the interpreter's lock from the one that trains. So small copies
leave in batches.
"""

import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from torchspill import _torch as private
from torchspill._gpu import Fence
from torchspill._sizes import MIB
from torchspill.memory.tiers.disk import DiskRegion
from torchspill.memory.tiers.history import Cargo, History, Interval, in_the_profiler
from torchspill.memory.tiers.sources import SourceRegion
from torchspill.memory.tiers.spill_file import SpillFile

_THREADS_EACH_WAY = 2
_MOST_BYTES_IN_A_BATCH = MIB
# A stack of experts has small blocks, which are mostly read together.
_MOST_BYTES_FROM_SOURCES = 16 * MIB
_SECONDS_TO_FILL_A_BATCH = 0.005


class Transfer:
    """One copy. It owns its buffers and its region until it is done, and touches nothing else.

    ``after`` has the GPU's copies that may still be using the buffers.
    """

    __slots__ = (
        "after",
        "batch",
        "buffers",
        "cargo",
        "done",
        "error",
        "is_write",
        "offset",
        "region",
        "subject",
    )
    batch: "_Batch"

    def __init__(
        self,
        cargo: Cargo,
        region: DiskRegion | SourceRegion,
        offset: int,
        buffers: list[memoryview],
        subject: object,
        after: Fence,
    ) -> None:
        self.cargo = cargo
        self.is_write = cargo.verb == "write"
        self.region = region
        self.offset = offset
        self.buffers = buffers
        self.subject = subject
        self.after = after
        self.done = False
        self.error: BaseException | None = None

    def cancel(self) -> None:
        """Skips the copy, or waits for it if it has begun."""
        with self.batch.running:
            if not self.done:
                self.batch.transfers.remove(self)
                self.finish()

    def finish(self) -> None:
        self.done = True
        del self.region, self.buffers, self.after


class _Batch:
    """Transfers that go one way."""

    def __init__(self, history: History, finished: deque[Transfer]) -> None:
        self.transfers: list[Transfer] = []
        self.nbytes = 0
        self.due = time.monotonic() + _SECONDS_TO_FILL_A_BATCH
        self.running = Lock()
        self._history = history
        self._finished = finished

    def run(self) -> None:
        """Makes the copies, or waits for the thread that is making them.

        So a thread that needs a block now does not queue behind transfers that can wait.
        """
        with self.running:
            began = time.perf_counter()
            _copy(self.transfers)
            ended = time.perf_counter()
            while self.transfers:
                transfer = self.transfers.pop(0)
                if transfer.error is None:
                    self._history.transfers.append(Interval(began, ended, transfer.cargo))
                transfer.finish()
                self._finished.append(transfer)


class Transfers:
    """Reads and writes have their own threads, so that write-back never holds up a prefetch."""

    def __init__(self, block_bytes: int) -> None:
        self.bytes_read = 0
        self.bytes_written = 0
        self.bytes_written_by_kind: defaultdict[str, int] = defaultdict(int)
        self.history = History()
        self.finished: deque[Transfer] = deque()
        self._batch_bytes = min(block_bytes, _MOST_BYTES_IN_A_BATCH)
        self._source_batch_bytes = min(block_bytes, _MOST_BYTES_FROM_SOURCES)
        self._threads = {
            verb: ThreadPoolExecutor(
                _THREADS_EACH_WAY, f"torchspill-{verb}", private.compute_on_this_thread_alone
            )
            for verb in ("read", "write")
        }
        self._filling: dict[str, _Batch] = {}

    @property
    def stall_seconds(self) -> float:
        return sum(self.history.stall_seconds.values())

    def count(self, cargo: Cargo) -> None:
        if cargo.verb == "read":
            self.bytes_read += cargo.nbytes
        else:
            self.bytes_written += cargo.nbytes
            self.bytes_written_by_kind[cargo.kind] += cargo.nbytes

    def start(self, transfer: Transfer) -> None:
        verb, kind, name, nbytes = transfer.cargo
        self.count(transfer.cargo)
        full = self._source_batch_bytes if isinstance(transfer.region, SourceRegion) else self._batch_bytes
        if nbytes >= full:  # Small ones are not to wait for it.
            self._send(verb)
        if (batch := self._filling.get(verb)) is None:
            batch = self._filling[verb] = _Batch(self.history, self.finished)
        transfer.batch = batch
        batch.transfers.append(transfer)
        batch.nbytes += nbytes
        with in_the_profiler(f"start {verb}", kind, name):
            if batch.nbytes >= full:
                self._send(verb)

    def send_reads(self) -> None:
        """Unless they are too few to be worth a thread's waking."""
        if "read" in self._filling and self._filling["read"].nbytes >= self._batch_bytes:
            self._send("read")

    def send_overdue(self) -> None:
        for verb, batch in list(self._filling.items()):
            if time.monotonic() > batch.due:
                self._send(verb)

    def _send(self, verb: str) -> None:
        if (batch := self._filling.pop(verb, None)) is not None:
            try:
                self._threads[verb].submit(batch.run)
            except RuntimeError:  # The interpreter is exiting, and an atexit handler may still want to save.
                batch.run()

    def wait(self, transfer: Transfer) -> None:
        if not transfer.done:
            if self._filling.get(transfer.cargo.verb) is transfer.batch:
                del self._filling[transfer.cargo.verb]
            with self.history.stalled(transfer.cargo):
                transfer.batch.run()

    def close(self) -> None:
        self._batch_bytes = self._source_batch_bytes = 0
        for verb, threads in self._threads.items():
            self._send(verb)
            threads.shutdown()
        self.finished.clear()


def _copy(transfers: list[Transfer]) -> None:
    parts: defaultdict[SpillFile, list[tuple[int, list[memoryview]]]] = defaultdict(list)
    try:
        for transfer in transfers:
            transfer.after.synchronize()
            if isinstance(region := transfer.region, DiskRegion):
                parts[region.file].append((region.start + transfer.offset, transfer.buffers))
        for file in parts:
            file.move(transfers[0].cargo.verb, parts[file])
    except Exception as error:
        for transfer in transfers:
            # Not its frames: they hold the buffer, and through their callers the manager.
            transfer.error = error.with_traceback(None)
        return
    for region, group in itertools.groupby(transfers, lambda transfer: transfer.region):
        if isinstance(region, SourceRegion):
            with _failing(together := list(group)):
                region.load([(transfer.offset, transfer.buffers) for transfer in together])
            continue
        for transfer in group:
            with _failing([transfer]):
                (region.note_stored if transfer.is_write else region.check_loaded)(
                    transfer.offset, transfer.buffers
                )


@contextlib.contextmanager
def _failing(transfers: list[Transfer]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for transfer in transfers:
            transfer.error = error.with_traceback(None)
