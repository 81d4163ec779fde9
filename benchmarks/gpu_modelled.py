"""Models a step of the 1.78B Llama on the stand-in, with no GPU. It exits with 1 if a target is missed.

Nothing is computed or copied. The host's CPU time is this machine's, and the calls and bytes are torch's real
ones, but a step's time comes from a rough model of the card. Each side runs in a process of its own.
"""

import argparse
import ast
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
GIB = 1 << 30
H100 = {"link_gb_per_s": 50}
SMALL_CARD = {"link_gb_per_s": 25, "memory_bytes": 24 * GIB}
# Pinned memory is never touched here, so the machine need not have this much.
HOST_BUDGET = "64GiB"
ON_THE_CPU = {"update_on": "cpu"}
COLUMNS = "step, s", "host, s", "link, s", "GPU, GiB", "up, B/p", "down, B/p", "events", "waits", "captures"
LEGEND = """\
Every figure is modelled, for one step: none is from a GPU. "host" is the process's CPU time. "link" is the
link's floor: the time of that side's bytes, in the busier direction. B/p is bytes for each parameter. The
last three count events created, stream waits and capture queries.

Large ops on the CPU (an optimizer, clipping, copies) are not run, and are not in "host". Each holds the
host's clock while its bytes pass at {host_gb_per_s:g} GB/s. AdamW has 28 bytes for each parameter."""


def run_side(name, engine, card, *, sizes=None, lora=False, host_gb_per_s=None, **options):
    """Prints its row. None if it failed."""
    job = {"engine": engine, "card": card, "sizes": sizes or {}, "lora": lora, "options": options}
    job = json.dumps(job | {"host_gb_per_s": host_gb_per_s})
    command = [sys.executable, HERE.parent / "tests" / "gpu" / "stand_in", "-m", "on_gpu.modelled", job]
    path = os.pathsep.join(filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")]))
    # A thread that spins would count as the host's time.
    environment = os.environ | {"PYTHONPATH": path, "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        print(f"{name:<26}FAILED, with status {done.returncode}\n{done.stderr}", flush=True)
        return None
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"{name:<26}" + "".join(f"{cell:>10}" for cell in cells_of(figures, card)), flush=True)
    return figures


def bytes_over_the_link(figures):
    return [figures[f"{way}_bytes"] + figures[f"pageable_{way}_bytes"] for way in ("uploads", "downloads")]


def cells_of(figures, card):
    up, down = bytes_over_the_link(figures)
    times = figures["step"], figures["host"], max(up, down) / (card["link_gb_per_s"] * 1e9)
    sizes = figures["peak"] / GIB, up / figures["parameters"], down / figures["parameters"]
    calls = (figures[name] for name in ("events_created", "stream_waits", "capture_queries"))
    return (
        *(f"{each:.2f}" for each in times),
        *(f"{each:.1f}" for each in sizes),
        *(f"{each:,}" for each in calls),
    )


def begin_table(title):
    print(f"\n{title}\n{'Modelled':<26}" + "".join(f"{column:>10}" for column in COLUMNS), flush=True)


def judge(what, figure, side, baseline, most):
    """A side that failed misses its targets."""
    ratio = side[figure] / baseline[figure] if side and baseline else float("nan")
    print(f"Modelled {what}: {ratio:.2f} times, at most {most}: {'met' if ratio <= most else 'MISSED'}")
    return ratio <= most


def large_card(args):
    begin_table("79 GiB on a 50 GB/s link, at 16 x 2,048 tokens")

    def paged(name, budget):
        # An option may move the update to the CPU, which cannot then be run for want of RAM.
        host = args.host_gb_per_s if args.option else None
        options = {"budget": {"cuda": budget, "cpu": HOST_BUDGET}} | dict(args.option)
        return run_side(name, "paged", H100, host_gb_per_s=host, **options)

    plain = run_side("Plain", "plain", H100)
    tight, roomy = paged("torchspill, 8 GiB", "8GiB"), paged("torchspill, all of it fits", "64GiB")
    return [
        judge("host time in 8 GiB, to plain's", "host", tight, plain, 4),
        judge("step in 8 GiB, to plain's", "step", tight, plain, 1.15),
        judge("host time when all fits, to plain's", "host", roomy, plain, 1.5),
    ]


def small_card(args, lora=False):
    begin_table(f"24 GiB on a 25 GB/s link, at 2 x 2,048 tokens: {'LoRA' if lora else 'full training'}")
    run = {"sizes": {"batch": 2}, "lora": lora, "host_gb_per_s": args.host_gb_per_s}
    plain = run_side("Plain, were there room", "plain", SMALL_CARD | {"memory_bytes": 79 * GIB}, **run)
    offloaded = run_side("FSDP2 with CPU offload", "fsdp", SMALL_CARD, **run)
    options = {"budget": {"cpu": HOST_BUDGET}} | dict(args.option)
    paged = run_side("torchspill", "paged", SMALL_CARD, **run, **options)
    sides = [plain, offloaded, paged]
    if not lora:
        sides.append(
            run_side("With the update on the CPU", "paged", SMALL_CARD, **run, **options | ON_THE_CPU)
        )
    if paged and offloaded:
        print(f"Modelled step, to FSDP2's: {paged['step'] / offloaded['step']:.2f} times")
    return [all(sides)]  # There is no target but that each runs.


def update_on_cpu(args):
    begin_table("As the first, with the update on the CPU, and activations left on the GPU")
    options = {"budget": {"cuda": "8GiB", "cpu": HOST_BUDGET}, "activations": False} | ON_THE_CPU
    side = run_side("torchspill, 8 GiB", "paged", H100, host_gb_per_s=args.host_gb_per_s, **options)
    moved = sum(bytes_over_the_link(side)) / side["parameters"] if side else float("nan")
    print(f"Bytes over the link, a parameter: {moved:.1f}, at most 13: {'met' if moved <= 13 else 'MISSED'}")
    return [moved <= 13]


PARTS = {
    "large-card": large_card,
    "update-on-cpu": update_on_cpu,
    "small-card": small_card,
    "lora": lambda args: small_card(args, lora=True),
}


def option(text):
    name, value = text.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
    return name, value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--option",
        type=option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for torchspill.manage",
    )
    parser.add_argument("--host-gb-per-s", type=float, default=50, help="the speed of the host's memory")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)!r}.")
    print(LEGEND.format(host_gb_per_s=args.host_gb_per_s))
    met = [each for part in args.parts or PARTS for each in PARTS[part](args)]
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
