"""Training, paged beside plain. It exits with 1 if a target is missed.

reference  A Llama of 478M parameters in a budget of 512 MiB.
traffic    Plain steps, alone and while another process moves the reference run's bytes.
checksums  The reference run with checksums=True, beside it without, and beside plain.
in-memory  The reference run with a budget that holds everything.
deepspeed  The reference run beside DeepSpeed ZeRO-3 on disk. Needs --deepspeed-python.
large      A Llama of 1.78B parameters, 26.5 GiB of training state, in 1 GiB.
mixture    LoRA on a mixture of 30B parameters, from its GGUF file of 17 GB, in 1 GiB. Needs 22 GiB of RAM.
frozen     LoRA on a Llama of 3B parameters in 512 MiB. Beside Soup too, given --soup-python.
sharded    The reference run on 2 ranks of one thread and 256 MiB, beside plain FSDP2.
checkpoint The reference run, saved and resumed.
tensors    Bookkeeping for 10,000 small tensors against 1,000, and memory over many steps.
sweep      Plots step time against budget and against tokens. Needs `pip install matplotlib`.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from training import bases, many_tensors
from training.floor import Disk
from training.traffic import Traffic
from training.turns import LARGE, Side, take_turns
from warm_up import warm_up_mkl

from torchspill.memory.tiers.folder import default_folder

# torch's own setting, which spares a peer most of its page faults.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


class Targets:
    def __init__(self):
        self.met = True

    def check(self, what, met):
        print(f"{what}: {'met' if met else 'MISSED'}")
        self.met &= met

    def at_most(self, what, value, target):
        self.check(
            f"{what} is {value:,.{2 if value < 100 else 0}f}, against at most {target:,}", value <= target
        )


def reference_side(args, **defaults):
    options = ("layers", "threads", "adamw", "budget", "eviction", "spill_dir")
    given = {name: getattr(args, name) for name in options if getattr(args, name) is not None}
    return Side("torchspill", **defaults | given)


def plain_twin(side):
    return side.but("plain", engine="plain")


def print_table(results):
    print(f"\n{'':<36}{'s a step':>10}{'RSS, MiB':>10}{'GB read':>10}{'written':>10}{'s waited':>10}")
    for result in results:
        row = f"{result.side.name:<36}{result.seconds:>10.1f}{result.rss_mib:>10,.0f}"
        if result.side.engine == "paged":
            read, written = (result.mean(name) / 1e9 for name in ("bytes_read", "bytes_written"))
            row += f"{read:>10.1f}{written:>10.1f}{result.mean('stall_seconds'):>10.1f}"
        print(row)
    print()


def check_reference(targets, disk, plain, paged):
    floor = disk.floor(paged, plain)
    print(f"{disk} A step's bytes take it {disk.seconds(paged):.1f} s.")
    print(f"The floor is {floor:.1f} s, {floor / plain.seconds:.2f} times plain's step.")
    targets.check("Equal losses", paged.losses == plain.losses)
    targets.at_most("Step time over plain's", paged.seconds / plain.seconds, 1.15)
    targets.at_most("Peak RSS in MiB", paged.rss_mib, 1200)


def reference(args, targets):
    side, disk = reference_side(args), Disk.measure(args.spill_dir)
    results = take_turns([plain_twin(side), side], args.steps)
    print_table(results)
    check_reference(targets, disk, *results)


def traffic(args, targets):
    side = reference_side(args)
    disturbance = Traffic(*take_turns([side], 1))

    def at_odd_steps(plain):
        is_odd = len(plain.steps) % 2
        return disturbance.spread_over(plain.steps[-1]["seconds"]) if is_odd else contextlib.nullcontext()

    (plain,) = take_turns([plain_twin(side)], 2 * args.steps, around_step=at_odd_steps)
    alone, beside = (statistics.mean(step["seconds"] for step in plain.steps[first::2]) for first in (2, 3))
    print(f"A plain step takes {alone:.1f} s alone, and {beside:.1f} s beside the traffic.")


def checksums(args, targets):
    side = reference_side(args)
    results = take_turns([plain_twin(side), side, side.but("with checksums", checksums=True)], args.steps)
    print_table(results)
    targets.check("Equal losses", results[0].losses == results[1].losses == results[2].losses)
    print(f"Checksums add {results[2].seconds / results[1].seconds - 1:.1%} to a step.")


def in_memory(args, targets):
    side = reference_side(args, budget="12GiB")
    plain, paged = results = take_turns([plain_twin(side), side], args.steps)
    print_table(results)
    targets.check("Equal losses", paged.losses == plain.losses)
    targets.at_most("Step time over plain's", paged.seconds / plain.seconds, 1.03)
    targets.check("No disk traffic", not any(s["bytes_read"] or s["bytes_written"] for s in paged.steps))


def deepspeed(args, targets):
    if not args.deepspeed_python:
        sys.exit("Pass --deepspeed-python. benchmarks/training/zero_infinity.py says how to set it up.")
    side, disk = reference_side(args), Disk.measure(args.spill_dir)
    peer = side.but("DeepSpeed", engine="deepspeed", python=args.deepspeed_python)
    malloc = {"MALLOC_MMAP_THRESHOLD_": "1048576"} | HUGE_PAGES
    tuned = peer.but("DeepSpeed, malloc tuned", environment=malloc)
    lean = tuned.but("DeepSpeed, tuned and checkpointing", checkpointing=True)
    # In two groups, as memory does not hold all five.
    plain, paged, *peers = take_turns([plain_twin(side), side, tuned], args.steps)
    peers += take_turns([peer, lean], args.steps)
    print_table([plain, paged, *peers])
    check_reference(targets, disk, plain, paged)
    speedup = min(result.seconds for result in peers) / paged.seconds
    targets.check(f"{speedup:.2f} times faster than its fastest, against at least 1.4", speedup >= 1.4)
    targets.at_most("RSS over its leanest", paged.rss_mib / min(result.rss_mib for result in peers), 0.5)


def large(args, targets):
    side = reference_side(args, **LARGE, batch=1, fixed_batch=True, learning_rate=1e-5, budget="1GiB")
    disk = Disk.measure(args.spill_dir)
    # The last forward pass runs the update of the step before it.
    (paged,) = take_turns([side], args.steps - 1)
    print_table([paged])
    print(f"{disk} A step's bytes take it {disk.seconds(paged):.1f} s.")
    falling = all(later < earlier for earlier, later in itertools.pairwise(paged.losses))
    targets.check(f"A falling loss ({', '.join(f'{loss:.3f}' for loss in paged.losses)})", falling)
    targets.at_most("Peak RSS in MiB", paged.rss_mib, 2048)


@contextlib.contextmanager
def base_written(args, name, write):
    """Beside the spill file, unless an earlier run has left it in --bases."""
    with tempfile.TemporaryDirectory(dir=args.bases or args.spill_dir or default_folder()) as folder:
        path = Path(args.bases or folder, name)
        if not path.exists():
            write(path, **{"layers": args.layers} if args.layers else {})
            os.sync()
        yield path


def mixture(args, targets):
    disk, attention = Disk.measure(args.spill_dir), ("q_proj", "k_proj", "v_proj", "o_proj")
    with base_written(args, "mixture.gguf", bases.write_mixture) as path:
        size, shape = path.stat().st_size, {"batch": 1, "length": 256, "vocabulary": bases.MIXTURE_VOCABULARY}
        side = reference_side(args, weights=str(path), adapted=attention, budget="1GiB", **shape)
        side = side.but(side.name, activations=args.activations)
        in_ram = side.but("all in RAM", engine="plain", environment=HUGE_PAGES)
        plain, paged = results = take_turns([in_ram, side], args.steps, warm_up=1)
    print_table(results)
    reads = paged.mean("bytes_read") / disk.reads
    print(f"{disk} A step's reads take it {reads:.1f} s. The file has {size / 1e9:.1f} GB.")
    targets.check("Equal losses", paged.losses == plain.losses)
    targets.at_most("Seconds to load", paged.at_the_end["load_seconds"], 10)
    targets.at_most(
        "Percent of the file written by then", 100 * paged.at_the_end["load_bytes_written"] / size, 1
    )
    targets.at_most("Percent of the file written in a step", 100 * paged.mean("bytes_written") / size, 2)
    targets.at_most("Peak RSS in MiB", paged.rss_mib, 2048)
    targets.at_most("Step time over the floor", paged.seconds / max(plain.seconds, reads), 1.25)


def frozen(args, targets):
    with base_written(args, "llama", bases.write_llama) as path:
        side = reference_side(args, weights=str(path), batch=1, vocabulary=bases.LLAMA_VOCABULARY)
        peer = plain_twin(side).but("plain", environment=HUGE_PAGES)
        soup = [peer.but("Soup", engine="soup", python=args.soup_python)] if args.soup_python else []
        plain, paged, *_ = results = take_turns([peer, side, *soup], args.steps)
        print_table(results)
        # By themselves, so that the page cache has room for the files.
        print_table(take_turns([peer.but("plain, on mapped weights", engine="mapped"), side], args.steps))
    targets.check("Equal losses", paged.losses == plain.losses)
    targets.at_most("Step time over plain's", paged.seconds / plain.seconds, 1.15)
    targets.at_most("Peak RSS over plain's", paged.rss_mib / plain.rss_mib, 0.2)


def sharded(args, targets):
    side = reference_side(args, ranks=2, threads=1, budget="256MiB")
    plain, paged = results = take_turns([side.but("plain FSDP2", engine="plain"), side], args.steps)
    print_table(results)
    targets.check("Equal losses", paged.losses == plain.losses)
    targets.at_most("Step time over plain's", paged.seconds / plain.seconds, 1.25)
    targets.at_most("A rank's peak RSS in MiB", paged.rss_mib, 1300)


def checkpoint(args, targets):
    side = reference_side(args, fixed_batch=True)
    with tempfile.TemporaryDirectory(dir=args.spill_dir or "/var/tmp") as folder:
        (straight,) = take_turns([side.but("straight")], 2)
        (saving,) = take_turns([side.but("saving", save_to=folder)], 1, warm_up=1)
        (resumed,) = take_turns([side.but("resumed", resume_from=folder)], 1, warm_up=1)
        gigabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9
    print_table([straight, saving, resumed])
    save, load = saving.at_the_end["save_seconds"], resumed.at_the_end["load_seconds"]
    print(f"The checkpoint is {gigabytes:.1f} GB. Saving takes {save:.0f} s, and loading {load:.0f} s.")
    targets.check("Equal losses", saving.losses + resumed.losses == straight.losses)
    targets.at_most("Peak RSS in MiB", max(saving.rss_mib, resumed.rss_mib), 1200)


def tensors(args, targets):
    torch.set_num_threads(args.threads or 1)
    few, many = many_tensors.bookkeeping_seconds((1000, 10_000), args.steps, args.spill_dir)
    print(f"Paging adds {few * 1e6:.0f} us an op with 1,000 tensors, and {many * 1e6:.0f} us with 10,000.")
    targets.at_most("Their ratio", many / few, 1.5)
    if args.memory_steps:
        rss = list(many_tensors.rss_by_step(args.memory_tensors, args.memory_steps, args.spill_dir))
        tenth = max(len(rss) // 10, 1)
        early, late = max(rss[:tenth]), max(rss[-tenth:])
        print(f"RSS is {early:.1f} MiB in the first tenth of {len(rss)} steps, and {late:.1f} in the last.")
        targets.at_most("Their ratio", late / early, 1.01)


def sweep(args, targets):
    from training.plot import Point, draw

    side, disk = reference_side(args), Disk.measure(args.spill_dir)

    def points(sides_by_x):
        sides = list(sides_by_x.values())
        plain, *results = take_turns([plain_twin(sides[0]), *sides], args.steps)
        print_table([plain, *results])
        targets.check("Equal losses", all(paged.losses == plain.losses for paged in results))
        for x, paged in zip(sides_by_x, results, strict=True):
            seconds = plain.seconds, paged.seconds, disk.seconds(paged), disk.floor(paged, plain)
            yield Point(x, *seconds, paged.mean("bytes_written") / 1e9)

    def budgets(*sizes):
        return {mib: side.but(f"{mib} MiB", budget=f"{mib}MiB") for mib in sizes}

    # In two groups, as memory does not hold them all.
    queue = side.but("512 MiB, by the queue", budget="512MiB", eviction="queue")
    *by_budget, _ = points(budgets(128, 512, 2048) | {None: queue})
    by_budget += points(budgets(4096))
    by_tokens = [by_budget[1]._replace(x=side.batch * side.length)]
    for batch, length in ((1, 128), (1, 512), (4, 512)):
        shaped = side.but(f"{batch * length} tokens", budget="512MiB", batch=batch, length=length)
        by_tokens += points({batch * length: shaped})
    print(disk)
    panels = {"Budget in MiB, at 1,024 tokens": by_budget, "Tokens a step, in 512 MiB": sorted(by_tokens)}
    print(panels)
    draw(panels, args.plot)


CASES = {
    "reference": reference,
    "traffic": traffic,
    "checksums": checksums,
    "in-memory": in_memory,
    "deepspeed": deepspeed,
    "large": large,
    "mixture": mixture,
    "frozen": frozen,
    "sharded": sharded,
    "checkpoint": checkpoint,
    "tensors": tensors,
    "sweep": sweep,
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", nargs="?", choices=CASES, default="reference")
    parser.add_argument("--budget")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one or two to warm up")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--adamw", choices=["default", "foreach", "fused"], help="by default, fused")
    parser.add_argument("--eviction", choices=["heap", "queue"])
    parser.add_argument("--spill-dir")
    parser.add_argument("--deepspeed-python", help="the interpreter of an environment that has DeepSpeed")
    parser.add_argument("--soup-python", help="the interpreter of one that has soup-cli, and peft")
    parser.add_argument("--bases", help="a folder that keeps the files of mixture and frozen between runs")
    parser.add_argument("--activations", choices=["int8"], help="for mixture: both sides round them")
    parser.add_argument("--memory-steps", type=int, default=500, help="for tensors")
    parser.add_argument("--memory-tensors", type=int, default=10_000, help="for tensors")
    parser.add_argument("--plot", default="step-time.png", help="where sweep draws")
    args = parser.parse_args()
    if args.steps < (2 if args.case == "large" else 1):
        parser.error("--steps must be at least 1, and 2 for the large case.")
    return args


if __name__ == "__main__":
    arguments, results = parse_arguments(), Targets()
    warm_up_mkl()
    CASES[arguments.case](arguments, results)
    sys.exit(0 if results.met else 1)
