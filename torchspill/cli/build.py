"""``torchspill build``."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from torchspill import _gpu
from torchspill.errors import BuildError
from torchspill.ops import _BUILDERS, OpBuilder
from torchspill.ops.cuda_builder import CudaBuilder
from torchspill.ops.toolchain import INSTRUCTION_SETS


def build(instruction_set: str | None, architectures: list[str]) -> bool:
    """Whether every op was built."""
    chosen: list[str | None] = [*INSTRUCTION_SETS] if instruction_set == "all" else [instruction_set]
    for_gpus: list[str | None] = [*architectures] or ([None] if _has_gpu_and_nvcc() else [])
    builders: list[OpBuilder] = [*map(CudaBuilder, for_gpus)]
    builders += [builder(each) for builder in reversed(_BUILDERS) for each in chosen]
    distinct = {
        f"{builder.NAME} ({builder.instruction_set})": builder for builder in builders if builder._is_used()
    }
    succeeded = True
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for name, future in {name: pool.submit(builder.build) for name, builder in distinct.items()}.items():
            try:
                print(f"{name}: {future.result()}", flush=True)
            except BuildError as error:
                print(f"torchspill: {error}", file=sys.stderr)
                succeeded = False
    finally:
        pool.shutdown(cancel_futures=True)
    return succeeded


def _has_gpu_and_nvcc() -> bool:
    return _gpu.is_available() and CudaBuilder().is_compatible()
