"""The ops beside their peers, and the time to build and to load them."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile

import torch
from racing import compare, copies_of, keep_freed_memory, rotating
from torch.nn import functional
from warm_up import warm_up_mkl

from torchspill import ops

SIZE = 4096
FROM = {"float32": torch.float32, "bfloat16": torch.bfloat16}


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
        outputs = itertools.cycle([linear(leaf, weight.clone()) for _ in range(copies_of(weight))])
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
for builder in (ops.UtilsBuilder, ops.RMSNormBuilder, ops.QuantizedLinearBuilder, ops.GGMLBuilder):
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
        ("all, cold", cold[-1], 60),
        ("all, warm", warm[-1], 0.1),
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
    parser.add_argument("--default-malloc", action="store_true", help="leave malloc as it is")
    arguments = parser.parse_args()
    warm_up_mkl()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    if not arguments.default_malloc:
        keep_freed_memory()
    for builder in (ops.RMSNormBuilder(), ops.QuantizedLinearBuilder()):
        builder.load()  # A failure must not be timed as the reference.
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__} ({capability}), kernels {builder.instruction_set}")
    outcomes = [met for name in arguments.only or CASES for met in CASES[name](arguments.turns)]
    sys.exit(0 if all(outcomes) else 1)
