"""Writes a checkpoint's folder.

Each save has data files of its own. The one rename of ``.metadata`` makes them the checkpoint, and only
then are the last save's files removed.
"""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from torchspill._atomic import replacing, sync
from torchspill._sizes import MIB
from torchspill.checkpoint.manifest import DATA_FILE, FILE_NAME, Blob, Manifest
from torchspill.errors import FormatError, MissingCheckpointError, SaveError, TorchspillError

# A container is charged for its dirty pages.
_BYTES_BETWEEN_SYNCS = 256 * MIB


@contextlib.contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except TorchspillError:
        raise
    except OSError as error:
        raise SaveError(
            f"Cannot save the checkpoint {folder}: {os.strerror(error.errno) if error.errno else error}. An "
            "earlier checkpoint there is unchanged. Free some space, or save to another folder."
        ) from error


class DataFile:
    """One rank's."""

    def __init__(self, folder: Path, save_id: str, rank: int) -> None:
        if not folder.is_dir():
            raise _not_shared(folder, rank)
        self.name = f"torchspill-{save_id}-{rank}.distcp"
        self.size = 0
        self._file = (folder / self.name).open("xb")
        self._synced = 0

    def append(self, data: bytes | memoryview) -> Blob:
        blob = Blob(self.name, self.size, len(data), zlib.crc32(data))
        self._file.write(data)
        self.size += len(data)
        if self.size - self._synced >= _BYTES_BETWEEN_SYNCS:
            self.sync()
        return blob

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._synced = self.size

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Either it is synced, or the save has already failed.
            self._file.close()


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """For one rank. Keeps other savers out, and clears away what failed or was replaced."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    if not created and not folder.is_dir():
        raise SaveError(f"Cannot save the checkpoint {folder}: that is a file. Give the path of a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some file systems can neither sync nor lock a folder.
        with contextlib.suppress(OSError):
            for each in created:
                sync(each.parent)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _remove_unused_files(folder)
        yield
    finally:
        _remove_unused_files(folder)
        os.close(descriptor)


def commit(folder: Path, manifest: Manifest, metadata: bytes) -> None:
    for rank, (name, size) in enumerate(manifest.files.items()):
        try:
            with open(folder / name, "rb") as file:  # Opening makes NFS ask the server for the size.
                visible = os.fstat(file.fileno()).st_size == size
        except FileNotFoundError:
            visible = False
        if not visible:
            raise _not_shared(folder, rank)
    with contextlib.suppress(OSError):
        sync(folder)
    with replacing(folder / FILE_NAME) as partial:
        partial.write_bytes(metadata)


def _not_shared(folder: Path, rank: int) -> SaveError:
    return SaveError(
        f"Cannot save the checkpoint {folder}: rank {rank} and rank 0 do not see the same folder there. "
        "Give every rank the same path, on a file system that all hosts share."
    )


def _remove_unused_files(folder: Path) -> None:
    try:
        used = Manifest.read(folder).files
    except MissingCheckpointError:
        used = {}
    except FormatError:
        return  # There is no telling which files it needs.
    with contextlib.suppress(OSError):
        unused = [
            path for path in folder.iterdir() if DATA_FILE.fullmatch(path.name) and path.name not in used
        ]
        for path in (*unused, *folder.glob(f".{FILE_NAME}.*.partial")):
            path.unlink()
