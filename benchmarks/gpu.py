"""Runs the GPU tests, then times the CUDA kernels and paged training. It exits with 1 if anything is missed.

It needs only torch, pytest and transformers, and nvcc. Training needs 48 GiB of GPU memory and 64 GiB of RAM.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "gpu")]
SECONDS_FOR_THE_TESTS = 240


def run_tests(tiny):
    tests = ROOT / "tests" / "gpu" / ("test_tensors.py" if tiny else "")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(tests)]
    try:
        return subprocess.run(command, timeout=SECONDS_FOR_THE_TESTS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests were stopped after {SECONDS_FOR_THE_TESTS} s.")
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="tests, kernels or training (default: all)")
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU")
    args = parser.parse_args()
    parts = args.parts or ["tests", "kernels", "training"]
    if unknown := set(parts) - {"tests", "kernels", "training"}:
        parser.error(f"There is no part {min(unknown)!r}.")
    os.environ["TORCHSPILL_SIMULATE"] = "1" if args.tiny else ""

    import torch
    from warm_up import warm_up_mkl

    warm_up_mkl()
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("CUDA found no GPU. --tiny runs this script on the CPU.")
    device = "a simulated GPU, whose times mean nothing" if args.tiny else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {device}", flush=True)
    passed = "tests" not in parts or run_tests(args.tiny)

    from on_gpu import kernels, training

    met = [*(kernels.run(args.tiny) if "kernels" in parts else ())]
    met += training.run(args.tiny) if "training" in parts else ()
    print(f"\n{sum(met)} of {len(met)} targets were met{'' if passed else ', and the tests FAILED'}.")
    return passed and (args.tiny or all(met))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
