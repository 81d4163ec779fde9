"""``torchspill doctor``. It builds nothing."""

import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

import torchspill
from torchspill import _gpu
from torchspill._host_memory import available_host_bytes
from torchspill._sizes import MIB, format_size
from torchspill.errors import BuildError, TorchspillError
from torchspill.memory.tiers.folder import default_folder, file_system_of, is_in_ram
from torchspill.memory.tiers.speed import measure_speed
from torchspill.memory.tiers.spill_file import SpillFile
from torchspill.ops import _BUILDERS, OpBuilder
from torchspill.ops.build_cache import cache_folder
from torchspill.ops.cuda_builder import CudaBuilder
from torchspill.ops.toolchain import REFERENCE, chosen_kernels, find_compiler

Rows = Iterator[tuple[str, str]]

_MOST_BYTES = 256 * MIB
_MOST_SECONDS = 2.0


def doctor(spill_dir: Path | None) -> bool:
    """Whether nothing is broken. A missing compiler only makes ops slower."""
    folder = default_folder() if spill_dir is None else spill_dir.absolute()
    sections = {"Versions": _versions(), "Tiers": _tiers(), "Spill folder": _disk(folder), "Ops": _ops()}
    healthy = True
    for title, rows in sections.items():
        print(title)
        try:
            for name, text in rows:
                print(f"  {name:<18}{text}", flush=True)
        except TorchspillError as error:
            print(f"  {'PROBLEM':<18}{error}")
            healthy = False
    return healthy


def _versions() -> Rows:
    yield "torchspill", torchspill.__version__
    yield "torch", torch.__version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for package in ("numpy", "transformers", "safetensors"):
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"


def _tiers() -> Rows:
    accelerator = torchspill.get_accelerator()
    if accelerator.device_name() == "cpu":
        yield "cuda", "no GPU"
    else:
        for index in range(accelerator.device_count()):
            yield accelerator.device_name(index), f"{format_size(accelerator.available_memory(index))} free"
    yield "cpu", f"{format_size(available_host_bytes())} free, {torch.get_num_threads()} threads"
    yield "disk", "the spill folder"


def _disk(folder: Path) -> Rows:
    yield "path", str(folder)
    file = SpillFile(folder)
    advice = ". It is in RAM, so spilling there frees no memory" if is_in_ram(folder) else ""
    free = shutil.disk_usage(folder).free
    yield "file system", f"{file_system_of(folder) or 'unknown'}, {format_size(free)} free{advice}"
    speed = measure_speed(file, min(_MOST_BYTES, free // 4), _MOST_SECONDS)
    speeds = f"reads {speed.reads / 1e9:.2f} GB/s, writes {speed.writes / 1e9:.2f} GB/s"
    yield "speed", f"{speeds} ({format_size(speed.nbytes)}, {'direct' if file.direct else 'buffered'} I/O)"


def _ops() -> Rows:
    try:
        yield "compiler", str(find_compiler())
    except BuildError as error:
        yield "compiler", str(error)
    yield "cache", str(cache_folder())
    yield "kernels", chosen_kernels()
    for builder in (each() for each in _BUILDERS):
        if builder._is_used():
            yield builder.NAME, _status(builder)
    if _gpu.is_available():
        yield CudaBuilder.NAME, _status(CudaBuilder())


def _status(builder: OpBuilder) -> str:
    if chosen_kernels() == REFERENCE:
        return "PyTorch reference, as TORCHSPILL_KERNELS asks"
    if builder.is_built():
        return "built"
    if builder.is_compatible():
        return "not built yet. Its first use builds it, or `torchspill build`, which shows any error"
    return "PyTorch reference (slower), until there is a compiler"
