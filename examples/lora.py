"""Trains a LoRA adapter on a language model whose weights stay at 4 bits, and are paged.

Then merges it into the model, and generates from what was saved.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import peft
import torch
from finetune import read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchspill


def load(args):
    """The model and its manager, if it has one."""
    source = {"gguf_file": args.gguf} if args.gguf else {}
    if not args.dequantized:
        manager = torchspill.Manager(budget=args.budget)
        source = source or {"quantize": args.format}
        return torchspill.hf.from_pretrained(args.model, manager, dtype=torch.float32, **source), manager
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, **source)
    if not args.gguf:
        rounded = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        torchspill.nn.quantize_model(rounded, args.format)
        model.load_state_dict(rounded.state_dict())
    return model, None


def load_merged(path, args):
    if path.suffix == ".gguf":
        return torchspill.hf.from_pretrained(path.parent, torchspill.Manager(args.budget), gguf_file=path)
    return AutoModelForCausalLM.from_pretrained(path)  # A folder needs no torchspill.


def main(args):
    torch.ones(1).cos()  # Sets MKL up on one thread. Otherwise, rarely, two runs differ in the last bits.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = read_text(args.text)[: 16 * args.steps * args.tokens]
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * args.tokens:
        sys.exit(f"The text has {len(tokens)} tokens, and needs {2 * args.tokens}. Lower --tokens.")
    *batches, held_out = tokens.unfold(0, args.tokens, args.tokens)[:, None]
    args.output.mkdir(parents=True, exist_ok=True)
    model, manager = load(args)

    # But for --activations, the training knows nothing of torchspill.
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr, fused=True)

    def loss_on(batch):
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    @torch.no_grad()
    def evaluate():
        model.eval()
        return loss_on(held_out).item()

    before = evaluate()
    model.train()
    for step in range(args.steps):
        start = time.perf_counter()
        with torchspill.quant.activations(args.activations):
            loss = loss_on(batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(f"step {step + 1}/{args.steps}  loss {loss.item():.6f}  {seconds:.1f} s", flush=True)
    print(f"Loss on held-out text: {before:.6f} before, {evaluate():.6f} after")
    model.save_pretrained(args.output, save_embedding_layers=False)
    print(f"Saved the adapter to {args.output}")
    print(f"Peak RSS: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")
    if manager:
        print(manager.report())
    if args.no_merge:
        return

    if args.gguf and not args.dequantized:
        report = torchspill.hf.save_merged(model, args.output / "merged" / "model.gguf", args.merged_format)
    else:
        report = torchspill.hf.save_merged(model, args.output / "merged")
        tokenizer.save_pretrained(report.path)
    print(report)
    if manager:
        manager.close(discard=True)
    model = load_merged(report.path.resolve(), args)
    print(f"Loss on held-out text, from the saved model: {evaluate():.6f}")
    prompt = tokenizer(args.prompt, return_tensors="pt")
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=32, do_sample=False)[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--format", default="q4_0")
    parser.add_argument(
        "--gguf", help="take the weights from this GGUF file, and only the tokenizer from --model"
    )
    parser.add_argument("--activations", choices=["int8"], help="round them in training, which is faster")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    parser.add_argument("--budget", default="128MiB")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=256, help="in each step")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output", type=Path, default=Path("adapter"), help="the merged model goes inside")
    parser.add_argument("--merged-format", default="f16", help="with --gguf, that of the tuned weights")
    parser.add_argument("--no-merge", action="store_true", help="stop once the adapter is saved")
    parser.add_argument("--prompt", default="The assert statement")
    parser.add_argument(
        "--dequantized", action="store_true", help="run the same on expanded weights, unpaged"
    )
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 2:
        parser.error("--steps must be at least 1, and --tokens at least 2")
    if not arguments.prompt:
        parser.error("--prompt must not be empty")
    try:
        main(arguments)
    except (torchspill.TorchspillError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
