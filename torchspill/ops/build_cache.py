"""Where built libraries are kept.

A library is ``ops/<op>-<instruction set>-<recipe>/<compiler>-<checksum>.so``. The recipe is a hash of the
sources, the flags, torch's version and the platform. The compiler has a hash apart from it, so that a machine
with no compiler still finds what was built for it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from torchspill._user_cache import user_cache_folder
from torchspill.errors import BuildError

_WORK_PREFIX = "building-"


def cache_folder() -> Path:
    chosen = os.environ.get("TORCHSPILL_CACHE_DIR") or user_cache_folder()
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def digest(data: object) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else repr(data).encode()).hexdigest()[:16]


class CacheEntry:
    """The libraries that were built from one recipe."""

    def __init__(self, name: str) -> None:
        self.folder = cache_folder() / "ops" / name

    def find(self, compiler: str = "*") -> Path | None:
        """Only a whole one: loading a truncated library would kill the process."""
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.glob(f"{compiler}-*.so")):
                with contextlib.suppress(OSError):
                    if path.stem.endswith(digest(path.read_bytes())):
                        return path
        return None

    def find_or_build(self, compiler: str, build: Callable[[Path], None]) -> Path:
        """``build`` writes the library at the path that it is given, in a folder of its own."""
        if found := self.find(compiler):
            return found
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                return self.find(compiler) or self._publish(compiler, build)
        except OSError as error:
            raise BuildError(
                f"Cannot write in the build cache {self.folder}: {error.strerror or error}. "
                "Set TORCHSPILL_CACHE_DIR to a folder that you can write to."
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The operating system drops the lock when its holder dies."""
        with open(self.folder / "lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:
                locked = False  # Some network file systems have no locks. Work may then be done twice.
            else:
                locked = True
                for abandoned in self.folder.glob(f"{_WORK_PREFIX}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            try:
                yield
            finally:
                if locked:  # Closing would not do, if another thread has forked in the meantime.
                    fcntl.flock(lock, fcntl.LOCK_UN)

    def _publish(self, compiler: str, build: Callable[[Path], None]) -> Path:
        with tempfile.TemporaryDirectory(
            prefix=_WORK_PREFIX, dir=self.folder, ignore_cleanup_errors=True
        ) as work:
            built = Path(work) / "library.so"
            build(built)
            if not built.is_file():
                raise BuildError("The compiler reported success, but wrote no library. Check CXX.")
            with open(built, "rb") as file:
                checksum = digest(file.read())
                os.fsync(file.fileno())
            return built.replace(self.folder / f"{compiler}-{checksum}.so")
