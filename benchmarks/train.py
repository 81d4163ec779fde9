"""The reference run, paged beside plain.

Each side has a process of its own. They take steps in turn, so that a machine whose speed drifts
slows both alike.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

WARM_UP_STEPS = 2
RSS_TARGET_MIB = 1200
TIME_TARGET = 1.6


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="512MiB")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after two to warm up")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--adamw", choices=["default", "foreach", "fused"], default="default")
    parser.add_argument("--eviction", choices=["heap", "queue"], default="heap")
    parser.add_argument("--spill-dir")
    parser.add_argument("--side", choices=["plain", "paged"], help=argparse.SUPPRESS)
    return parser.parse_args()


def run_side(args):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import torchspill

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=args.layers,
        hidden_size=1536,
        intermediate_size=4096,
        num_attention_heads=12,
        vocab_size=8192,
    )
    manager = None
    if args.side == "paged":
        manager = torchspill.Manager(args.budget, eviction=args.eviction, spill_dir=args.spill_dir)
        with manager.init():
            model = LlamaForCausalLM(config)
    else:
        model = LlamaForCausalLM(config)
    options = {} if args.adamw == "default" else {args.adamw: True}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)

    losses, seconds, stats = [], [], []
    for step in range(WARM_UP_STEPS + args.steps):
        print(flush=True)
        input()  # Waits for its turn.
        start = time.perf_counter()
        tokens = torch.randint(config.vocab_size, (2, 512))
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        stats.append(manager and manager.stats())
        seconds.append(time.perf_counter() - start)
        print(f"{args.side} step {step}: loss {losses[-1]:.6f}, {seconds[-1]:.1f} s", file=sys.stderr)

    result = {
        "losses": losses,
        "seconds": statistics.mean(seconds[WARM_UP_STEPS:]),
        "rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    if manager:
        print(manager.report(), file=sys.stderr)
        for name in ("bytes_read", "bytes_written", "stall_seconds"):
            result[name] = (getattr(stats[-1], name) - getattr(stats[WARM_UP_STEPS - 1], name)) / args.steps
    print(json.dumps(result), flush=True)


def compare(args):
    command = [sys.executable, __file__, *sys.argv[1:], "--side"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = [subprocess.Popen([*command, side], **pipes) for side in ("plain", "paged")]

    def answer(side):
        return side.stdout.readline() or sys.exit("One side failed: see its error above.")

    def take_step(side):
        side.stdin.write("\n")
        return answer(side)

    try:
        answers = [answer(side) for side in sides]
        for _ in range(WARM_UP_STEPS + args.steps):
            answers = [take_step(side) for side in sides]
    finally:
        for side in sides:
            side.kill()
    plain, paged = map(json.loads, answers)
    ratio = paged["seconds"] / plain["seconds"]
    equal = paged["losses"] == plain["losses"]
    print(f"\n{'':<8}{'seconds a step':>16}{'peak RSS, MiB':>16}")
    for side, result in (("plain", plain), ("paged", paged)):
        print(f"{side:<8}{result['seconds']:>16.1f}{result['rss_mib']:>16,.0f}")
    read, written, stall = paged["bytes_read"] / 1e9, paged["bytes_written"] / 1e9, paged["stall_seconds"]
    print(
        f"\nA paged step reads {read:.1f} GB, writes {written:.1f} GB and waits {stall:.1f} s for the disk."
    )
    print(f"Losses equal: {equal}")
    print(f"Step time: {ratio:.2f} times plain's (target: at most {TIME_TARGET})")
    print(f"Peak RSS: {paged['rss_mib']:,.0f} MiB (target: at most {RSS_TARGET_MIB:,})")
    return equal and ratio <= TIME_TARGET and paged["rss_mib"] <= RSS_TARGET_MIB


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.steps < 1:
        sys.exit("--steps must be at least 1.")
    if arguments.side:
        run_side(arguments)
    else:
        sys.exit(0 if compare(arguments) else 1)
