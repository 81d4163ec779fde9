"""Products with GGML's formats beside ggml, bitsandbytes and dense floats; and the encoders."""

import argparse
import functools
import importlib.util
import itertools
import sys
import time

import ggml
import torch
from racing import compare, copies_of, keep_freed_memory, rotating, within
from torch.nn import functional
from warm_up import warm_up_mkl

from torchspill import ops
from torchspill.ops.ggml import GGMLInt8Builder
from torchspill.quant import QTensor, activations, load_safetensors, quantize
from torchspill.quant.formats import FORMATS

SIZE = 4096
COMMON = ("Q4_0", "Q8_0", "Q4_K", "Q6_K")


def by_ggml(x, weight):
    """With the weight as it is, and in each way that ggml can repack it."""
    runs, expected = {}, functional.linear(x, weight)
    for name, layout in ggml.layouts().items():
        if (first := ggml.Product(x, weight, layout)).is_supported:
            assert (first.result() - expected).norm() < 0.02 * expected.norm()  # It rounds x to 8 bits.
            turns = itertools.cycle([ggml.Product(x, weight, layout) for _ in range(copies_of(weight))])
            runs[f"ggml {weight.ggml_dtype}, {name}"] = lambda turns=turns: next(turns)()
    return runs


def by_bitsandbytes(x, dense):
    if importlib.util.find_spec("bitsandbytes") is None:
        return {}
    import bitsandbytes

    layers = []
    for _ in range(4):
        layers.append(layer := bitsandbytes.nn.Linear4bit(SIZE, SIZE, bias=False, quant_type="nf4"))
        layer.load_state_dict({"weight": dense})
        layer.to("cpu").eval()
    turns = itertools.cycle(layers)
    return {"bitsandbytes nf4": lambda: next(turns)(x)}


@functools.cache
def square(name):
    """Its speed does not depend on its values, so a few rows are repeated."""
    values = torch.randn(SIZE // 16, SIZE)
    return values.repeat(16, 1) if name is None else QTensor(quantize(values, name).qdata.repeat(16, 1), name)


def forward(x, weight, mode=None):
    """A model's products are all in one context, so entering it is not timed."""
    return within(activations(mode), rotating(weight, lambda copy: functional.linear(x, copy)))


def backward(x, weight, mode=None):
    leaf = x.clone().requires_grad_()
    with activations(mode):
        outputs = [functional.linear(leaf, weight.clone()) for _ in range(copies_of(weight))]
    grad, turns = torch.randn_like(outputs[0]), itertools.cycle(outputs)
    return lambda: torch.autograd.grad(next(turns), leaf, grad, retain_graph=True)


def title_of(rows):
    return f"{SIZE} x {SIZE}, {rows} row{'s' * (rows > 1)}"


def float_cases(arguments):
    for rows in arguments.rows or (1, 16, 512):
        x = torch.randn(rows, SIZE)
        ours = {name: forward(x, square(name)) for name in arguments.formats or COMMON}
        dense = {"dense float32": forward(x, square(None))}
        yield compare(title_of(rows), ours, dense, 1.1, arguments.turns, by_bitsandbytes(x, square(None)))


def gradient_cases(arguments):
    for rows in arguments.rows or (512,):
        x, names = torch.randn(rows, SIZE), arguments.formats or [n for n, f in FORMATS.items() if f.planes]
        ours = {name: backward(x, square(name)) for name in names}
        rounded = {f"{name}, int8": backward(x, square(name), "int8") for name in names if name in COMMON}
        dense = {"dense float32": backward(x, square(None))}
        yield compare(f"{title_of(rows)}, the input's gradient", ours, dense, 1.05, arguments.turns, rounded)


def int8_cases(arguments):
    for rows in arguments.rows or (1, 16, 512):
        x = torch.randn(rows, SIZE)
        dense = {"dense float32": forward(x, square(None))}
        for name in arguments.formats or COMMON:
            ours = {f"{name}, int8": forward(x, square(name), "int8")}
            yield compare(title_of(rows), ours, by_ggml(x, square(name)), 1, arguments.turns, dense)
        if rows == 512 and "avx512_vnni" in ggml.instruction_sets():
            ours = {f"{name}, int8": forward(x, square(name), "int8") for name in arguments.formats or COMMON}
            yield compare(title_of(rows), ours, dense, 0.6, arguments.turns)


def table_cases(arguments):
    for rows in arguments.rows or (1, 16, 512):
        x = torch.randn(rows, SIZE)
        for title, timed in (
            (title_of(rows), forward),
            (f"{title_of(rows)}, the input's gradient", backward),
        ):
            ours = {
                name: timed(x, square(name)) for name in arguments.formats or ("IQ4_NL", "IQ4_XS", "MXFP4")
            }
            yield compare(title, ours, {"Q4_K": timed(x, square("Q4_K"))}, 1.25, arguments.turns)


def expert_cases(arguments):
    experts, channels, columns = 128, 768, 2048
    one = torch.randn(1, channels, columns)
    dense = one.repeat(experts, 1, 1)
    stacks = {
        name: QTensor(quantize(one, name).qdata.repeat(experts, 1, 1), name)
        for name in arguments.formats or ("Q4_K", "Q8_0")
    }
    for rows, is_gradient in itertools.product(arguments.rows or (4, 16, 64), (False, True)):
        x = torch.randn(experts * rows, channels if is_gradient else columns)
        ends = torch.arange(1, experts + 1, dtype=torch.int32) * rows

        def grouped(stack, x=x, ends=ends, is_gradient=is_gradient):
            return functional.grouped_mm(x, stack if is_gradient else stack.mT, offs=ends)

        batches = x.view(experts, rows, -1)
        matrices = dense if is_gradient else dense.mT
        peers = {
            "dense float32, grouped_mm": functools.partial(grouped, dense),
            "dense float32, bmm": functools.partial(torch.bmm, batches, matrices),
        }
        ours = {name: rotating(stack, grouped) for name, stack in stacks.items()}
        rounded = {f"{name}, int8": within(activations("int8"), run) for name, run in ours.items()}
        way = "gradient" if is_gradient else "forward"
        title = f"{experts} experts of {channels} x {columns}, {rows} rows each, {way}"
        yield compare(title, ours, peers, 0.6 if rows <= 16 else 1.05, arguments.turns, rounded)


def error_cases(_arguments):
    print("\nError of int8 activations against float64, as a share of the result's norm")
    for (kind, x), name in itertools.product(
        {
            "normal": torch.randn(64, SIZE),
            "with outliers": torch.randn(64, SIZE).index_fill(1, torch.arange(0, SIZE, 200), 20),
        }.items(),
        COMMON,
    ):
        weight = square(name)
        exact = weight.dequantize(torch.float64)
        with activations("int8"):
            ours, gradient = functional.linear(x, weight), x @ weight
        theirs = ggml.Product(x, weight, ggml.layouts()["CPU"]).result()
        pairs = (ours, exact.t()), (gradient, exact), (theirs, exact.t())
        errors = [
            (actual - x.double() @ matrix).norm() / (x.double() @ matrix).norm() for actual, matrix in pairs
        ]
        print("  {:<20}{:<6} forward {:.2%}, gradient {:.2%}, ggml {:.2%}".format(kind, name, *errors))
    return ()


def encoder_cases(_arguments):
    from huggingface_hub import hf_hub_download

    tensors = load_safetensors(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
    # Every kind of matrix, from three layers. Most are 576 wide, so they are cut into rows of one block.
    chosen = [t for name, t in tensors.items() if t.dim() == 2 and any(f".{i}." in name for i in (0, 15, 29))]
    weights = [each.float().view(-1, 256) for each in (*chosen, tensors["model.embed_tokens.weight"][:4096])]
    print(f"\nRMS error on {len(weights)} matrices of SmolLM2-135M, over ggml's (target: at most 1.03)")
    for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"):
        errors, seconds = [], []
        for encode in (quantize, ggml.quantize):
            start = time.perf_counter()
            packed = [encode(weight, name) for weight in weights]
            seconds.append(time.perf_counter() - start)
            errors.append(
                torch.stack([(q.dequantize() - w).norm() for q, w in zip(packed, weights, strict=True)])
            )
        overall, worst = errors[0].norm() / errors[1].norm(), (errors[0] / errors[1]).max()
        verdict = "met" if worst <= 1.03 else "MISSED"
        timing = f"{seconds[0]:.1f} s, and ggml {seconds[1]:.1f} s on one thread"
        print(f"  {name}  {overall:.3f} in all, {worst:.3f} at worst  {verdict}  ({timing})")
        yield worst <= 1.03


CASES = {
    "floats": float_cases,
    "gradients": gradient_cases,
    "int8": int8_cases,
    "tables": table_cases,
    "experts": expert_cases,
    "errors": error_cases,
    "encoders": encoder_cases,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--formats", nargs="+")
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    warm_up_mkl()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    keep_freed_memory()
    GGMLInt8Builder().load()
    (builder := ops.GGMLBuilder()).load()  # A failure must not be timed as the reference.
    print(f"torch {torch.__version__}, kernels {builder.instruction_set}, ggml {ggml.instruction_sets()}")
    outcomes = [met for name in options.only or CASES for met in CASES[name](options)]
    sys.exit(0 if all(outcomes) else 1)
