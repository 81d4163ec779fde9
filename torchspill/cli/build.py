"""``torchspill build``."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from torchspill.errors import BuildError
from torchspill.ops import _BUILDERS
from torchspill.ops.toolchain import INSTRUCTION_SETS


def build(instruction_set: str | None) -> bool:
    """Whether every op was built."""
    chosen: list[str | None] = [*INSTRUCTION_SETS] if instruction_set == "all" else [instruction_set]
    builders = [builder(each) for builder in reversed(_BUILDERS) for each in chosen]
    distinct = {f"{builder.NAME} ({builder.instruction_set})": builder for builder in builders}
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
