"""Runs the GPU tests, and times paged training and the CUDA kernels. It exits with 1 if anything is missed.

Each part is a process of its own, and is stopped before 8 minutes have passed, nvcc's build included. It
needs only torch, pytest, transformers and nvcc. Training needs 48 GiB of GPU memory and 64 GiB of RAM.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "gpu"
# The most telling first.
PARTS = {
    "tests": "paged training, checkpoints and FSDP2 give plain PyTorch's bits",
    "training": "the 1.78B Llama in an 8 GiB budget, beside in-memory training and the link's floor",
    "kernel-tests": "the CUDA kernels' values",
    "offload": "the same Llama beside FSDP2's CPU offload",
    "kernels": "the CUDA kernels' speed",
}
# Interrupted, pytest still prints its failures.
SECONDS_TO_INTERRUPT, SECONDS_TO_KILL = 450, 465


def run_tests(part, tiny):
    import pytest

    kernels = TESTS / "test_kernels.py"
    if part == "tests":
        chosen = [TESTS / "test_tensors.py::test_the_architecture"] if tiny else [TESTS, "--ignore", kernels]
    else:
        chosen = [f"{kernels}::test_per_channel_scale" if tiny else kernels]
    return pytest.main(["--verbose", "--tb=short", "-p", "no:cacheprovider", *map(str, chosen)]) == 0


def run_here(part, tiny):
    """Whether it passed. The times of a tiny run mean nothing, so it has no targets."""
    sys.path[:0] = map(str, [ROOT, ROOT / "tests", TESTS])
    if part.endswith("tests"):
        return run_tests(part, tiny)
    import torch
    from warm_up import warm_up_mkl

    warm_up_mkl()
    if not torch.cuda.is_available():
        sys.exit("CUDA found no GPU. `make check-cuda` checks this script on the stand-in.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    if part == "kernels":
        from on_gpu import kernels

        met = list(kernels.run(tiny))
    else:
        from on_gpu import training

        met = training.beside_the_floor(tiny) if part == "training" else training.beside_fsdp(tiny)
    return tiny or all(met)


@contextlib.contextmanager
def time_limit(process):
    """Stops the process, and the compilers that it has started."""

    def send(number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    limits = {SECONDS_TO_INTERRUPT: signal.SIGINT, SECONDS_TO_KILL: signal.SIGKILL}
    timers = [threading.Timer(seconds, send, [number]) for seconds, number in limits.items()]
    try:
        for timer in timers:
            timer.start()
        yield
    finally:
        for timer in timers:
            timer.cancel()
        if process.poll() is None:
            send(signal.SIGKILL)


def run_apart(part, tiny, say):
    say(f"\n=== {part}: {PARTS[part]}\n")
    command, start = [sys.executable, "-u", __file__, "--here", part, *["--tiny"] * tiny], time.monotonic()
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, start_new_session=True, **piped) as process, time_limit(process):
        for line in process.stdout:
            say(line)
        passed = process.wait() == 0
    seconds = time.monotonic() - start
    verdict = "passed" if passed else "FAILED" if seconds < SECONDS_TO_INTERRUPT else "was CUT OFF"
    say(f"=== {part} {verdict} after {seconds:.0f} s\n")
    return passed


def parse_arguments():
    epilog = "parts:\n" + "\n".join(f"  {name:<14}{what}" for name, what in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all of them")
    parser.add_argument("--out", default=os.devnull, help="a file to which each line is added as it comes")
    parser.add_argument("--tiny", action="store_true", help="only check this script, as on the stand-in")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)!r}.")
    if "STAND_IN_LIBRARY" in os.environ and not args.tiny:
        parser.error("The stand-in cannot time these runs. Pass --tiny, or run benchmarks/gpu_modelled.py.")
    return args


def main():
    args = parse_arguments()
    if args.here:
        return run_here(args.here, args.tiny)
    with open(args.out, "a") as out:

        def say(text):
            for file in (out, sys.stdout):
                print(text, end="", file=file, flush=True)

        passed = [run_apart(part, args.tiny, say) for part in args.parts or PARTS]
    return all(passed)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
