"""Fetches torch's CUDA wheel and builds the libraries that it loads, once. It does not import torch."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

TORCH = "2.11.0"
LIBRARY = "libstand_in.so"
_SOURCES = Path(__file__).resolve().with_name("runtime")
_OPENED_AT_RUN_TIME = {"libcuda.so.1", "libnvrtc.so.13"}


def wheel():
    """The folder that holds torch, without the NVIDIA packages that it depends on."""

    def install(folder):
        # Few of its modules are ever imported, so each is compiled when it first is, if that will be kept.
        bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"
        options = ["--quiet", "--no-deps", bytecode, "--target", folder]
        _run(folder, sys.executable, "-m", "pip", "install", *options, f"torch=={TORCH}")
        if not (folder / "torch" / "lib" / "libtorch_cuda.so").exists():
            sys.exit(f"pip gave a build of torch {TORCH} without CUDA. The stand-in needs PyPI's, for Linux.")

    return _cached(f"torch-{TORCH}-{sys.implementation.cache_tag}", install)


def libraries(wheel):
    """The folder that holds ours, and one by the name of each of NVIDIA's that leads to it."""

    def build(folder):
        symbols, names = _wanted_by(wheel / "torch")
        _build_ours(folder, {symbol for symbol, _ in symbols})
        for name in names:
            _build_alias(folder, name, {version for _, version in symbols if _is_version_of(name, version)})

    recipe = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(_SOURCES.iterdir())])
    return _cached(f"libraries-{hashlib.sha256(recipe).hexdigest()[:16]}", build)


def _cached(name, fill):
    """A folder gets its name only when it is whole, and one process at a time fills it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torchspill"
    root = Path(os.environ.get("TORCHSPILL_CACHE_DIR") or default).expanduser().resolve() / "stand-in"
    root.mkdir(parents=True, exist_ok=True)
    folder, unfinished = root / name, root / f"{name}.unfinished"
    with open(root / f"{name}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"stand-in: preparing {folder}, once", file=sys.stderr, flush=True)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            fill(unfinished)
            unfinished.rename(folder)
    return folder


def _run(folder, *command):
    try:
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The stand-in needs pip, g++, binutils and nvcc 13. {error}")


def _wanted_by(torch):
    """NVIDIA's symbols, each with its version, and the names of its libraries."""
    files = [*torch.glob("lib/*.so"), *torch.glob("*.so")]
    undefined = re.findall(r" U (\w+)@?(\S*)", _run(torch, "nm", "--dynamic", "--undefined-only", *files))
    symbols = {each for each in undefined if re.match(r"_*(cu|nccl|nv)", each[0]) or each[1] == "NVSHMEM"}
    needed = re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", _run(torch, "readelf", "--dynamic", *files))
    return symbols, {*needed, *_OPENED_AT_RUN_TIME}


def _is_version_of(library, version):
    return version == library or (version == "NVSHMEM" and "nvshmem" in library)


def _build_ours(folder, symbols):
    """Each symbol has a weak definition, which serves where runtime/ has none."""
    stub = '__attribute__((weak)) int {0}() {{ return stand_in_unwritten("{0}"); }}\n'
    stubs = "int stand_in_unwritten(const char*);\n" + "".join(map(stub.format, sorted(symbols)))
    (folder / "stubs.c").write_text(stubs)
    # As one file, so that the headers are parsed once. nvcc is used only because it knows where CUDA's are.
    (folder / "all.cpp").write_text(
        "".join(f'#include "{path}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    )
    nvcc = shutil.which("nvcc") or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
    _run(folder, nvcc, "-std=c++20", "-O2", "-c", "-Xcompiler=-fPIC,-fvisibility=hidden", "all.cpp")
    _run(folder, "g++", "-w", "-fPIC", "-c", "-x", "c", "stubs.c")
    _run(folder, "g++", "-shared", "all.o", "stubs.o", "-ldl", "-o", LIBRARY, f"-Wl,-soname,{LIBRARY}")


def _build_alias(folder, name, versions):
    """It is empty, but the loader insists on the versions that torch was linked against."""
    (folder / "versions.map").write_text("".join(f"{version} {{}};\n" for version in versions))
    script = ["-Wl,--version-script=versions.map"] if versions else []
    _run(folder, "g++", "-shared", "-o", name, f"-Wl,-soname,{name}", *script, "-Wl,--no-as-needed", LIBRARY)
