"""Chooses the spill folder."""

import os
import re
from pathlib import Path

from torchspill._user_cache import user_cache_folder

_RAM_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs"}


def is_in_ram(folder: Path) -> bool:
    return file_system_of(folder) in _RAM_FILE_SYSTEMS


def file_system_of(folder: Path) -> str | None:
    # Of mounts on one point, the last hides the others.
    kinds = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        unescaped = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point)
        kinds[Path(os.fsdecode(unescaped))] = os.fsdecode(kind)
    real = folder.resolve()
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), None)


def default_folder() -> Path:
    """The user's cache folder, else /var/tmp. Not /tmp, which is often RAM."""
    cache = user_cache_folder()
    usable = [folder for folder in (cache, Path("/var/tmp")) if _can_write(folder)]
    return min(usable, key=is_in_ram, default=cache)


def _can_write(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
