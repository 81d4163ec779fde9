"""One unnamed file, read and written past the page cache."""

import errno
import fcntl
import os
import tempfile
import weakref
from pathlib import Path

from torchspill._libc import PAGE
from torchspill._sizes import round_up
from torchspill.errors import SpillError

_NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")


class SpillFile:
    """The file has no name, so it is private, and it goes when the process does, however that ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._length = 0
        self._truncated = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="torchspill-", buffering=0) as file:
                self.fd = os.dup(file.fileno())
        except OSError as error:
            raise SpillError(
                f"Cannot write in the spill folder {folder}: {error.strerror}. "
                "Pass spill_dir= a folder that you can write to."
            ) from error
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.direct = set_direct(self.fd, True)

    def grow(self, nbytes: int) -> None:
        # The spare page is never written, so no write can hide a truncation by restoring the length.
        length = nbytes + PAGE
        if length > self._length:
            self.check_length()
            # Growing waits for every transfer in flight, so it takes more than it needs. Holes are free.
            try:
                self._set_length(round_up(length + length // 4, PAGE))
            except OSError:
                try:
                    self._set_length(length)
                except OSError as error:
                    raise self._failure("write", error) from error

    def _set_length(self, length: int) -> None:
        os.ftruncate(self.fd, length)
        self._length = length

    def write(self, offset: int, source: memoryview) -> None:
        self.move("write", [(offset, [source])])

    def read(self, offset: int, target: memoryview) -> None:
        self.move("read", [(offset, [target])])

    def move(self, verb: str, parts: list[tuple[int, list[memoryview]]]) -> None:
        """Each part is an offset, and the buffers that follow it. Neighbours share a system call."""
        runs: list[tuple[int, list[memoryview]]] = []
        end = None
        for offset, buffers in sorted(parts, key=lambda part: part[0]):
            if offset != end:
                runs.append((offset, []))
            runs[-1][1].extend(filter(len, buffers))
            end = offset + sum(map(len, buffers))
        for start, buffers in runs:
            self._transfer(verb, start, buffers)
        if verb == "read":
            # A write beyond a truncation leaves a hole, which reads as zeros with no error.
            self.check_length()

    def drop_cache(self) -> None:
        """So that a measurement sees the disk."""
        try:
            os.fdatasync(self.fd)
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise self._failure("write", error) from error

    def check_length(self) -> None:
        expected = self._length
        self._truncated |= os.fstat(self.fd).st_size < expected
        if self._truncated:
            raise self._short_read()

    def _transfer(self, verb: str, offset: int, buffers: list[memoryview]) -> None:
        move = os.pwritev if verb == "write" else os.preadv
        while buffers:
            was_direct = self.direct
            try:
                count = move(self.fd, buffers[:_MOST_BUFFERS], offset)
            except OSError as error:
                if error.errno != errno.EINVAL or not was_direct:
                    raise self._failure(verb, error) from error
                # Some file systems accept the flag, and refuse the transfer.
                self.direct = set_direct(self.fd, False)
                continue
            if count == 0:
                full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise self._short_read() if verb == "read" else self._failure(verb, full)
            offset += count
            drop_front(buffers, count)

    def _short_read(self) -> SpillError:
        return SpillError(
            f"Short read: the spill file in {self.folder} has been truncated, and the tensors that were "
            "only there are lost. Start again from your last checkpoint."
        )

    def _failure(self, verb: str, error: OSError) -> SpillError:
        cause = f"Cannot {verb} the spill file in {self.folder}: {error.strerror or error}."
        if error.errno in _NO_SPACE:
            cause += " The disk is full: free some space, or pass spill_dir= a folder on a larger disk."
        else:
            cause += " Check that disk, or pass spill_dir= a folder on another."
        return SpillError(cause + (" The values are still in memory." if verb == "write" else ""))


def set_direct(fd: int, direct: bool) -> bool:
    """Whether transfers now pass the page cache by."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
    except OSError:
        return False
    return direct


def drop_front(buffers: list[memoryview], nbytes: int) -> None:
    """Leaves what a short transfer did not reach."""
    while buffers and nbytes >= len(buffers[0]):
        nbytes -= len(buffers.pop(0))
    if nbytes:
        buffers[0] = buffers[0][nbytes:]
