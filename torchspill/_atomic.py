"""Replaces a file only when its successor is whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write. Tensors that are mapped from the old file keep their values."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private.
        with suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        sync(partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror or error}. Nothing was saved", os.fspath(path)
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Some file systems cannot sync a folder.
        sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
