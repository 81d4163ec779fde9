"""Finds the C++ compiler, and the instruction sets that this CPU can run."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from torchspill import _torch as private
from torchspill.errors import BuildError, OptionError

INSTALL_A_COMPILER = (
    "Install g++ 10 or later (`apt install g++`, `dnf install gcc-c++` or `conda install gxx`), "
    "or set CXX to a C++20 compiler."
)
BEFORE_THE_LOG = " It said:"
REFERENCE, NEON_DOT = "reference", "neon_dot"

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
NEON_DOT_FLAGS = ("-march=armv8.2-a+dotprod",)
# Each needs the one before it. Never -march=native: a cache may be shared between CPUs.
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {"portable": ()}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": _AVX2, "avx512": _AVX512, "avx512_vnni": (*_AVX512, "-mavx512vnni")}
elif platform.machine() == "aarch64":
    INSTRUCTION_SETS |= {NEON_DOT: NEON_DOT_FLAGS}

# Overrides a -march in CXX, or one that the compiler was built with.
BASELINE = {"x86_64": ["-march=x86-64"], "aarch64": ["-march=armv8-a"]}.get(platform.machine(), [])


def supported_instruction_sets() -> list[str]:
    """From the slowest to the fastest."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best == "avx512" and private.cpu_has_vnni():
        best = "avx512_vnni"
    if NEON_DOT in INSTRUCTION_SETS and torch.cpu.get_capabilities().get("dot"):
        best = NEON_DOT
    names = list(INSTRUCTION_SETS)
    return names[: names.index(best) + 1] if best in names else names[:1]


def chosen_kernels() -> str:
    """An instruction set, or REFERENCE."""
    choices = [REFERENCE, *supported_instruction_sets()]
    chosen = os.environ.get("TORCHSPILL_KERNELS", "").strip().lower() or choices[-1]
    if chosen not in choices:
        raise OptionError(f"TORCHSPILL_KERNELS is {chosen!r}. On this CPU it can be {', '.join(choices)}.")
    return chosen


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    remedy: str = INSTALL_A_COMPILER

    def __str__(self) -> str:
        return shlex.join(self.command)

    def identity(self) -> list[object]:
        """Changes when the compiler does. It is not run, so that a warm load stays quick."""
        found = [Path(path).resolve() for path in map(which, self.command) if path is not None]
        name = os.path.basename(self.command[0])  # ccache is one file under every compiler's name.
        return [name, self.command[1:], *((str(p), p.stat().st_size, int(p.stat().st_mtime)) for p in found)]

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        """Everything that it writes goes in ``folder``, so that a killed build leaves nothing elsewhere."""
        # The assembler and the linker are found through PATH.
        path = os.pathsep.join([*_search_path(), os.path.dirname(self.command[0]), os.defpath])
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                env={**os.environ, "PATH": path, "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"Cannot run the compiler {self}: {error}. {self.remedy}") from error
        if done.returncode:
            raise BuildError(
                f"The compiler {self} failed with status {done.returncode}. {self.remedy}"
                f"{BEFORE_THE_LOG}\n{done.stdout.strip()}"
            )


def find_compiler() -> Compiler:
    setting = os.environ.get("CXX", "").strip()
    if setting:
        try:
            first, *rest = [setting] if which(setting) else shlex.split(setting)
        except ValueError as error:
            raise BuildError(f"Cannot read CXX={setting!r}: {error}. {INSTALL_A_COMPILER}") from error
        if (path := which(first)) is None:
            raise BuildError(f"CXX names the compiler {first!r}, which was not found. {INSTALL_A_COMPILER}")
        return Compiler((path, *rest))
    for name in ("g++", "c++", "clang++", f"{platform.machine()}-conda-linux-gnu-g++"):
        if (path := which(name)) is not None:
            return Compiler((path,))
    raise BuildError(f"No C++ compiler was found. {INSTALL_A_COMPILER}")


def _search_path() -> list[str]:
    """Notebooks, cron and IDEs run an environment's Python without putting its bin folder on PATH."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable), os.path.join(sys.base_prefix, "bin")]
    return [folder for folder in folders if folder]


def which(name: str) -> str | None:
    path = shutil.which(name, path=os.pathsep.join(_search_path()))
    return None if path is None else os.path.abspath(path)
