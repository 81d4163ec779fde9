"""Builds an op's C++ on first use, and loads it."""

import contextlib
import os
import platform
import sys
import sysconfig
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch

from torchspill.errors import BuildError, OptionError
from torchspill.ops.build_cache import CacheEntry, digest
from torchspill.ops.toolchain import (
    BASELINE,
    INSTRUCTION_SETS,
    REFERENCE,
    Compiler,
    chosen_kernels,
    find_compiler,
    supported_instruction_sets,
)

SOURCE_FOLDER = Path(__file__).parent / "csrc"
# The compiler may not fuse or reorder arithmetic: kernels say where they want that.
FLAGS = (
    *("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fPIC", "-shared", "-fvisibility=hidden", "-Wno-psabi"),
)

_loaded: dict[Path, Any] = {}


class OpBuilder(ABC):
    """One native library. ``instruction_set`` is by default the best that this CPU runs."""

    NAME: ClassVar[str]
    #: Under ``csrc``. Every header there counts as a source too.
    SOURCES: ClassVar[tuple[str, ...]]
    #: Whether there is a build for each instruction set.
    VECTORIZED: ClassVar[bool] = True

    def __init__(self, instruction_set: str | None = None) -> None:
        if instruction_set is None:
            chosen = chosen_kernels()
            instruction_set = supported_instruction_sets()[-1] if chosen == REFERENCE else chosen
        if instruction_set not in INSTRUCTION_SETS:
            raise OptionError(
                f"The instruction sets are {', '.join(INSTRUCTION_SETS)}, not {instruction_set!r}."
            )
        self.instruction_set = instruction_set if self.VECTORIZED else "portable"

    def is_compatible(self) -> bool:
        """Whether this machine can run the op, and it is built or there is a compiler. Builds nothing."""
        if self._why_it_cannot_run():
            return False
        with contextlib.suppress(BuildError):
            return self.is_built() or bool(self._compiler())
        return False

    def is_built(self) -> bool:
        return self._entry().find() is not None

    def build(self) -> Path:
        """The library's path. Where the compiler is missing or fails, another compiler's build serves."""
        entry = self._entry()
        try:
            compiler = self._compiler()

            def compile_to(path: Path) -> None:
                what = f"the {self.NAME} op ({self.instruction_set})"
                print(f"torchspill: building {what}, once, in {entry.folder}", file=sys.stderr, flush=True)
                compiler.run(self._arguments(path), path.parent)

            return entry.find_or_build(digest(compiler.identity()), compile_to)
        except BuildError as error:
            if found := entry.find():
                return found
            raise BuildError(f"Cannot build the {self.NAME} op. {error}") from None

    def load(self) -> Any:
        """The op's library, built if need be. Raises BuildError, with the compiler's message."""
        if reason := self._why_it_cannot_run():
            raise BuildError(reason)
        folder = self._entry().folder
        if folder not in _loaded:
            path = self.build()
            try:
                _loaded.setdefault(folder, self._open(path))
            except OSError as error:
                raise BuildError(
                    f"Cannot load the {self.NAME} op: {error.__cause__ or error}. Delete {folder} to build "
                    "it again, or set TORCHSPILL_CACHE_DIR to a folder that programs may run from."
                ) from error
        return _loaded[folder]

    @abstractmethod
    def _open(self, path: Path) -> Any: ...

    def _is_used(self) -> bool:
        return True

    def _why_it_cannot_run(self) -> str | None:
        if self.instruction_set in supported_instruction_sets():
            return None
        return f"This CPU cannot run {self.instruction_set}. Leave the instruction set out."

    def _compiler(self) -> Compiler:
        return find_compiler()

    def _flags(self) -> list[str]:
        return [*FLAGS, *BASELINE, *INSTRUCTION_SETS[self.instruction_set]]

    def _arguments(self, output: Path) -> list[str]:
        # No run path: torch is loaded first, and so the library works with any copy of this version.
        root = Path(torch.__file__).parent
        sources = [str(SOURCE_FOLDER / source) for source in self.SOURCES]
        with_torch = ["-isystem", str(root / "include"), "-L", str(root / "lib"), "-ltorch_cpu"]
        return [*self._flags(), *sources, *with_torch, "-o", str(output)]

    def _entry(self) -> CacheEntry:
        files = [*(SOURCE_FOLDER / source for source in self.SOURCES), *sorted(SOURCE_FOLDER.rglob("*.h"))]
        try:
            sources = [(path.name, digest(path.read_bytes())) for path in files]
        except OSError as error:
            raise BuildError(f"Cannot read the source {error.filename}. Install torchspill again.") from error
        recipe = digest([sources, self._flags(), str(torch.__version__), _platform()])
        return CacheEntry(f"{self.NAME}-{self.instruction_set}-{recipe}")


def _platform() -> list[object]:
    """A library that was linked against a newer C library does not load on an older one."""
    try:
        c_library = os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        c_library = sysconfig.get_config_var("HOST_GNU_TYPE")
    return [sys.platform, platform.machine(), c_library]
