"""Copies between host memory and a slower tier, on background threads."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock

from torchspill._gpu import Event
from torchspill.memory.tiers.base import Region

_THREADS_EACH_WAY = 2


class Transfer:
    """One copy. It owns its buffer and its region until it is done, and touches nothing else."""

    def __init__(self, copy: Callable[[], None], is_write: bool, subject: object) -> None:
        self.is_write = is_write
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
        self.stall_seconds = 0.0
        self._readers = ThreadPoolExecutor(_THREADS_EACH_WAY, "torchspill-read")
        self._writers = ThreadPoolExecutor(_THREADS_EACH_WAY, "torchspill-write")
        self._finished: SimpleQueue[Transfer] = SimpleQueue()

    def read(self, region: Region, offset: int, targets: list[memoryview], subject: object) -> Transfer:
        self.bytes_read += sum(map(len, targets))
        copy = functools.partial(_copy, region.read, offset, targets, None)
        return self._start(self._readers, Transfer(copy, False, subject))

    def write(
        self, region: Region, offset: int, sources: list[memoryview], subject: object, after: Event | None
    ) -> Transfer:
        """``after`` is the download that is still filling the sources."""
        self.bytes_written += sum(map(len, sources))
        copy = functools.partial(_copy, region.write, offset, sources, after)
        return self._start(self._writers, Transfer(copy, True, subject))

    def wait(self, transfer: Transfer) -> None:
        if not transfer.done:
            began = time.perf_counter()
            transfer.run()
            self.stall_seconds += time.perf_counter() - began

    def next_finished(self) -> Transfer | None:
        return None if self._finished.empty() else self._finished.get()

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()

    def _start(self, threads: ThreadPoolExecutor, transfer: Transfer) -> Transfer:
        try:
            threads.submit(_run_and_report, transfer, self._finished)
        except RuntimeError:  # The interpreter is exiting, and an atexit handler may still want to save.
            _run_and_report(transfer, self._finished)
        return transfer


def _copy(
    move: Callable[[int, memoryview], None], offset: int, buffers: list[memoryview], after: Event | None
) -> None:
    if after is not None:
        after.synchronize()
    for buffer in buffers:
        move(offset, buffer)
        offset += len(buffer)


def _run_and_report(transfer: Transfer, finished: SimpleQueue[Transfer]) -> None:
    transfer.run()
    finished.put(transfer)
