"""Chooses the spill folder."""

import os
from pathlib import Path

import psutil

from torchspill._user_cache import user_cache_folder

_RAM_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs"}


def is_in_ram(folder: Path) -> bool:
    return file_system_of(folder) in _RAM_FILE_SYSTEMS


def file_system_of(folder: Path) -> str | None:
    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of mounts on one point, the last hides the others.
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return None if deepest is None else deepest.fstype


def default_folder() -> Path:
    """The user's cache folder, else /var/tmp. Not /tmp, which is often RAM."""
    cache = user_cache_folder()
    usable = [folder for folder in (cache, Path("/var/tmp")) if _can_write(folder)]
    return min(usable, key=is_in_ram, default=cache)


def _can_write(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
