"""``python tests/gpu/stand_in ARGS...`` runs ``python ARGS...`` with torch's CUDA wheel, on the stand-in."""

import os
import sys
from pathlib import Path

import prepare


def environment():
    wheel = prepare.wheel()
    libraries = prepare.libraries(wheel)

    def before(name, *folders):
        return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(name)])))

    return os.environ | {
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": before("PYTHONPATH", wheel, Path(__file__).resolve().parents[1]),
        "STAND_IN_LIBRARY": str(libraries / prepare.LIBRARY),
        # What torch compiles here at run time is empty, and must not be kept for a real GPU to find.
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
