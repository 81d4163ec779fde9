"""The ops beside their peers, and the time to build and to load them.

The contenders of a case take turns, so that a machine whose speed drifts slows all alike. Weights rotate
through more memory than the cache holds. malloc keeps what is freed, so that nobody pays for page faults.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn import functional

from torchspill import ops

SIZE = 4096
ROTATED_BYTES = 128 << 20
SECONDS_OF_A_TURN = 0.1
MALLOC_SETTINGS = ((-1, 2**31 - 1), (-3, 32 << 20))  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
FROM = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def race(contenders, turns):
    """Each contender's median milliseconds."""
    samples = {name: [] for name in contenders}
    for turn in range(turns + 1):
        for name, run in contenders.items():
            run()  # Brings its input back into the cache.
            end = time.perf_counter() + SECONDS_OF_A_TURN
            while (start := time.perf_counter()) < end:
                run()
                if turn:
                    samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in samples.items()}


def compare(title, ours, peers, most, turns, context=None):
    """Whether each of ours takes at most ``most`` times the best peer's time."""
    times = race(ours | peers | (context or {}), turns)
    best = min(times[name] for name in peers)
    print(f"\n{title} (target: at most {most:.2f} times the best peer's time)")
    for name, milliseconds in times.items():
        ratio = milliseconds / best
        verdict = f"{ratio:8.2f}  {'met' if ratio <= most else 'MISSED'}" if name in ours else ""
        print(f"  {name:<44}{milliseconds:9.3f} ms{verdict}", flush=True)
    return all(times[name] <= most * best for name in ours)


def rotating(weight, run):
    """``run(copy)``, on one copy of the weight after another."""
    copies = itertools.cycle([weight.clone() for _ in range(max(ROTATED_BYTES // weight.nbytes, 2))])
    return lambda: run(next(copies))


def rms_norm_cases(turns):
    x, weight, grad = torch.randn(1, 300, SIZE), torch.randn(SIZE), torch.randn(1, 300, SIZE)

    def builtin(x, weight):
        return functional.rms_norm(x, (SIZE,), weight, 1e-5)

    def formula(x, weight):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight

    peers = {
        "F.rms_norm": builtin,
        "torch.compile of F.rms_norm": torch.compile(builtin, dynamic=False),
        "torch.compile of the formula": torch.compile(formula, dynamic=False),
    }
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()

    def forward(norm):
        return lambda: norm(x, weight)

    def both(norm):
        return lambda: torch.autograd.grad(norm(*leaves), leaves, grad)

    for title, timed, most in (("forward", forward, 1 / 1.5), ("forward and backward", both, 1 / 2)):
        ours, theirs = {"torchspill": timed(ops.rms_norm)}, {name: timed(f) for name, f in peers.items()}
        context = {"a bare copy": x.clone} if timed is forward else None
        yield compare(f"rms_norm, float32 [1, 300, {SIZE}], {title}", ours, theirs, most, turns, context)


def weight_only(weight, kind, group_size=-1):
    """The codes, and a linear layer on them."""
    codes, scales = ops.weight_quantize(weight, f"weight_only_{kind}", None, group_size, pack=kind == "int4")
    return codes, lambda x, codes: ops.weight_only_linear(x, codes, None, scales, kind, None, group_size)


def forwards(name, codes, linear, x):
    return {
        f"{name}, from {source}": rotating(codes, lambda codes, x=x.to(dtype): linear(x, codes))  # noqa: B008
        for source, dtype in FROM.items()
    }


def few_rows_cases(turns):
    weight = torch.randn(SIZE, SIZE)
    int8, scales = ops.weight_quantize(weight)
    nibbles = torch.randint(16, (SIZE, SIZE), dtype=torch.int32)
    int4 = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    for rows in (1, 16):
        x = torch.randn(rows, SIZE)
        peers8, peers4 = {}, {}
        for source, dtype in FROM.items():
            operands = x.to(dtype), scales.to(dtype)
            peers8[f"_weight_int8pack_mm, {source}"] = rotating(
                int8, lambda codes, given=operands: torch._weight_int8pack_mm(given[0], codes, given[1])
            )
        for group in (64, 128, 256):
            operands = x.bfloat16(), group, torch.rand(SIZE // group, SIZE, 2).bfloat16()
            peers4[f"_weight_int4pack_mm_for_cpu, groups of {group}"] = rotating(
                int4,
                lambda codes, given=operands: torch._weight_int4pack_mm_for_cpu(given[0], codes, *given[1:]),
            )
        title = f"{SIZE} x {SIZE}, {rows} row{'s' * (rows > 1)}"
        yield compare(f"int8, {title}", forwards("int8", *weight_only(weight, "int8"), x), peers8, 1, turns)
        ours = forwards("int4", *weight_only(weight, "int4"), x)
        ours |= forwards("int4, groups of 128", *weight_only(weight, "int4", 128), x)
        ours |= forwards("int4, groups of 64", *weight_only(weight, "int4", 64), x)
        yield compare(f"packed int4, {title}", ours, peers4, 1, turns)


def many_rows_cases(turns):
    weight, x, grad = torch.randn(SIZE, SIZE), torch.randn(512, SIZE), torch.randn(512, SIZE)
    x[:, ::200] *= 20  # Half a percent of outlier columns, as in a large language model.
    int8, scales = ops.weight_quantize(weight, "llm.int8")
    layers = {
        "int8": weight_only(weight, "int8"),
        "int4, groups of 128": weight_only(weight, "int4", 128),
        "LLM.int8": (int8, lambda x, codes: ops.llm_int8_linear(x, codes, None, scales)),
    }
    ours = {name: run for kind, layer in layers.items() for name, run in forwards(kind, *layer, x).items()}
    dense = {"dense float32": rotating(weight, lambda weight: functional.linear(x, weight))}
    yield compare(f"{SIZE} x {SIZE}, 512 rows", ours, dense, 1.1, turns)

    def backward(weight, linear, dtype):
        leaf, given = x.to(dtype, copy=True).requires_grad_(), grad.to(dtype)
        outputs = itertools.cycle(
            [linear(leaf, weight.clone()) for _ in range(ROTATED_BYTES // weight.nbytes)]
        )
        return lambda: torch.autograd.grad(next(outputs), leaf, given, retain_graph=True)

    ours = {
        f"{kind}, from {source}": backward(*layer, dtype)
        for kind, layer in layers.items()
        for source, dtype in FROM.items()
    }
    dense = {"dense float32": backward(weight, functional.linear, torch.float32)}
    yield compare(f"{SIZE} x {SIZE}, 512 rows, the input's gradient", ours, dense, 1.1, turns)


def build_cases(_turns):
    program = """
import time
from torchspill import ops
start = time.perf_counter()
for builder in (ops.UtilsBuilder, ops.RMSNormBuilder, ops.QuantizedLinearBuilder):
    builder().load()
    print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"TORCHSPILL_CACHE_DIR": cache}, "stderr": subprocess.DEVNULL}
        cold, warm = (
            subprocess.check_output([sys.executable, "-c", program], **options).split() for _ in "12"
        )
    print("\nBuilding, one op after another")
    for name, seconds, most in (
        ("utils, cold", cold[0], 10),
        ("all, cold", cold[2], 60),
        ("all, warm", warm[2], 0.1),
    ):
        met = float(seconds) <= most
        print(f"  {name:<44}{float(seconds):9.3f} s  (at most {most})  {'met' if met else 'MISSED'}")
        yield met


CASES = {"rms_norm": rms_norm_cases, "few": few_rows_cases, "many": many_rows_cases, "build": build_cases}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument(
        "--default-malloc", action="store_true", help="leave malloc as it is, page faults and all"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    for setting, value in () if arguments.default_malloc else MALLOC_SETTINGS:
        ctypes.CDLL(None).mallopt(setting, value)
    for builder in (ops.RMSNormBuilder(), ops.QuantizedLinearBuilder()):
        builder.load()  # A failure must not be timed as the reference.
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__} ({capability}), kernels {builder.instruction_set}")
    outcomes = [met for name in arguments.only or CASES for met in CASES[name](arguments.turns)]
    sys.exit(0 if all(outcomes) else 1)
