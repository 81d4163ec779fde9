"""Copies between host memory and a slower tier, on background threads."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock

from torchspill._gpu import Event
from torchspill.memory.tiers.disk import DiskRegion
from torchspill.memory.tiers.history import Cargo, History, in_the_profiler

_THREADS_EACH_WAY = 2


class Transfer:
    """One copy. It owns its buffer and its region until it is done, and touches nothing else."""

    def __init__(self, copy: Callable[[], None], cargo: Cargo, subject: object) -> None:
        self.cargo = cargo
        self.is_write = cargo.verb == "write"
        self.subject = subject
        self.done = False
        self.error: BaseException | None = None
        self._copy: Callable[[], None] | None = copy
        self._running = Lock()

    def run(self) -> None:
        """Makes the copy, or waits for the thread that is making it.

        So a thread that needs a block now does not queue behind transfers that can wait.
        """
        with self._running:
            if self._copy is not None:
                try:
                    self._copy()
                except Exception as error:
                    # Not its frames: they hold the buffer, and through their callers the manager.
                    self.error = error.with_traceback(None)
                self._copy = None
            self.done = True

    def cancel(self) -> None:
        """Skips the copy, or waits for it if it has begun."""
        with self._running:
            self._copy = None
            self.done = True


class Transfers:
    """Reads and writes have their own threads, so that write-back never holds up a prefetch."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.bytes_written = 0
        self.history = History()
        self._readers = ThreadPoolExecutor(_THREADS_EACH_WAY, "torchspill-read")
        self._writers = ThreadPoolExecutor(_THREADS_EACH_WAY, "torchspill-write")
        self._finished: SimpleQueue[Transfer] = SimpleQueue()

    @property
    def stall_seconds(self) -> float:
        return sum(self.history.stall_seconds.values())

    def start(
        self,
        cargo: Cargo,
        region: DiskRegion,
        offset: int,
        buffers: list[memoryview],
        subject: object,
        after: Event | None,
    ) -> Transfer:
        """``after`` is the download that is still filling the buffers."""
        move: Callable[[int, list[memoryview]], None]
        if cargo.verb == "write":
            self.bytes_written += cargo.nbytes
            threads, move = self._writers, region.store
        else:
            self.bytes_read += cargo.nbytes
            threads, move = self._readers, region.load
        copy = functools.partial(_copy, move, offset, buffers, after, self.history, cargo)
        transfer = Transfer(copy, cargo, subject)
        with in_the_profiler(f"start {cargo.verb}", cargo.kind, cargo.name):
            try:
                threads.submit(_run_and_report, transfer, self._finished)
            except RuntimeError:  # The interpreter is exiting, and an atexit handler may still want to save.
                _run_and_report(transfer, self._finished)
        return transfer

    def wait(self, transfer: Transfer) -> None:
        if not transfer.done:
            with self.history.stalled(transfer.cargo):
                transfer.run()

    def next_finished(self) -> Transfer | None:
        return None if self._finished.empty() else self._finished.get()

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()


def _copy(
    move: Callable[[int, list[memoryview]], None],
    offset: int,
    buffers: list[memoryview],
    after: Event | None,
    history: History,
    cargo: Cargo,
) -> None:
    if after is not None:
        after.synchronize()
    with history.transferring(cargo):
        move(offset, buffers)


def _run_and_report(transfer: Transfer, finished: SimpleQueue[Transfer]) -> None:
    transfer.run()
    finished.put(transfer)
