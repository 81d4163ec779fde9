"""Builds the CUDA kernels with nvcc. They link nothing of torch's, so a CPU build of torch can build them."""

import os
import re
from pathlib import Path

from torchspill import _gpu
from torchspill.errors import BuildError, OptionError
from torchspill.ops.builder import SOURCE_FOLDER, OpBuilder
from torchspill.ops.kernels import CudaKernels
from torchspill.ops.toolchain import Compiler, find_compiler, which

_INSTALL_NVCC = "Install the CUDA toolkit, version 12 or later, or set CUDA_HOME to where it is."
# As on the CPU, arithmetic is fused only where a kernel says so.
_FLAGS = ("-std=c++20", "-O3", "-fmad=false", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden")


class CudaBuilder(OpBuilder):
    """Every op's CUDA kernels. ``instruction_set``, such as "sm_90", is by default the current GPU's."""

    NAME = "cuda"
    SOURCES = tuple(f"cuda/{name}.cu" for name in ("runtime", "rms_norm", "inputs", "weight_only", "ggml"))

    def __init__(self, instruction_set: str | None = None) -> None:
        if instruction_set is None:
            instruction_set = f"sm_{_gpu.architecture(_gpu.choose(None, 'Building for the current GPU'))}"
        if not re.fullmatch(r"sm_\d{2,3}", instruction_set):
            raise OptionError(f'A CUDA architecture is written like "sm_90", not {instruction_set!r}.')
        self.instruction_set = instruction_set

    def _why_it_cannot_run(self) -> str | None:
        return None if _gpu.is_available() else "There is no GPU to run the CUDA kernels on."

    def _compiler(self) -> Compiler:
        homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
        for name in (*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"):
            if (path := which(name)) is not None:
                program, *options = find_compiler().command
                host = [] if options else ["-ccbin", program]  # It takes only a bare program.
                # It finds its headers beside the path that it was run by.
                return Compiler((os.path.realpath(path), *host), _INSTALL_NVCC)
        raise BuildError(f"nvcc was not found. {_INSTALL_NVCC}")

    def _flags(self) -> list[str]:
        return [*_FLAGS, f"-arch={self.instruction_set}"]

    def _arguments(self, output: Path) -> list[str]:
        return [*self._flags(), *(str(SOURCE_FOLDER / source) for source in self.SOURCES), "-o", str(output)]

    def _open(self, path: Path) -> CudaKernels:
        return CudaKernels(path)
