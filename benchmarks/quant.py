"""Products with GGML's formats beside ggml, bitsandbytes and dense floats; and the K-quant encoders."""

import argparse
import importlib.util
import itertools
import sys
import time

import ggml
import torch
from racing import compare, copies_of, keep_freed_memory, rotating
from torch.nn import functional
from warm_up import warm_up_mkl

from torchspill import ops
from torchspill.quant import load_safetensors, quantize

SIZE = 4096


def by_ggml(x, weight):
    products = [ggml.Product(x, weight) for _ in range(copies_of(weight))]
    expected = functional.linear(x, weight)
    assert (products[0].result() - expected).norm() < 0.02 * expected.norm()  # It rounds x to 8 bits.
    turns = itertools.cycle(products)
    return lambda: next(turns)()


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


def product_cases(arguments):
    dense, turns = torch.randn(SIZE, SIZE), arguments.turns
    weights = {name: ggml.quantize(dense, name) for name in arguments.formats}
    for rows in arguments.rows:
        x, title = torch.randn(rows, SIZE), f"{SIZE} x {SIZE}, {rows} row{'s' * (rows > 1)}"

        def linear(weight, x=x):
            return rotating(weight, lambda copy: functional.linear(x, copy))

        floats, others = {"dense float32": linear(dense)}, by_bitsandbytes(x, dense)
        ours = {f"torchspill {name}": linear(weight) for name, weight in weights.items()}
        theirs = {f"ggml {name}": by_ggml(x, weight) for name, weight in weights.items()}
        if rows <= 16:
            for index, pair in enumerate(zip(ours.items(), theirs.items(), strict=True)):
                yield compare(
                    title, *({name: run} for name, run in pair), 1, turns, {} if index else floats | others
                )
            continue
        yield compare(title, ours, floats, 1.1, turns, theirs | others)

        def backward(weight, x=x):
            leaf = x.clone().requires_grad_()
            outputs = itertools.cycle(
                [functional.linear(leaf, weight.clone()) for _ in range(copies_of(weight))]
            )
            return lambda: torch.autograd.grad(next(outputs), leaf, x, retain_graph=True)

        ours = {f"torchspill {name}": backward(weight) for name, weight in weights.items()}
        yield compare(f"{title}, the input's gradient", ours, {"dense float32": backward(dense)}, 1.1, turns)


def encoder_cases(_arguments):
    from huggingface_hub import hf_hub_download

    tensors = load_safetensors(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
    # Every kind of matrix, from three layers. Most are 576 wide, so they are cut into rows of one block.
    chosen = [t for name, t in tensors.items() if t.dim() == 2 and any(f".{i}." in name for i in (0, 15, 29))]
    weights = [each.float().view(-1, 256) for each in (*chosen, tensors["model.embed_tokens.weight"][:4096])]
    print(f"\nRMS error on {len(weights)} matrices of SmolLM2-135M, over ggml's (target: at most 1.03)")
    for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"):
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


CASES = {"products": product_cases, "encoders": encoder_cases}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--formats", nargs="+", default=["Q4_0", "Q8_0", "Q4_K"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    warm_up_mkl()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    keep_freed_memory()
    (builder := ops.GGMLBuilder()).load()  # A failure must not be timed as the reference.
    print(f"torch {torch.__version__}, kernels {builder.instruction_set}, ggml {ggml.instruction_sets()}")
    outcomes = [met for name in options.only or CASES for met in CASES[name](options)]
    sys.exit(0 if all(outcomes) else 1)
