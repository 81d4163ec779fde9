"""Fine-tunes every weight of a Hugging Face language model on a text, within a memory budget."""

import argparse
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchspill


def read_text(path):
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    has_utf16_mark = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        text = data.decode("utf-16" if has_utf16_mark else "utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text (it has null bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def main(args):
    torch.ones(1).cos()  # Sets MKL up on one thread. Otherwise, rarely, two runs differ in the last bits.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # A token is seldom over 16 characters, and tokenizing a whole corpus would take more than the budget.
    text = read_text(args.text)[: 16 * args.steps * args.tokens]
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.tokens:
        sys.exit(f"The text has {len(tokens)} tokens, and a step takes {args.tokens}. Lower --tokens.")
    batches = tokens.unfold(0, args.tokens, args.tokens)[:, None]
    args.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    if args.plain:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        manager = torchspill.Manager(budget=args.budget)
        model = torchspill.hf.from_pretrained(
            args.model, manager=manager, model_class=AutoModelForCausalLM, dtype=torch.float32
        )
    torchspill.hf.use_chunked_loss(model)  # With --plain too, as it changes the last bits.

    # From here on, nothing knows about torchspill.
    def loss_on(batch):
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    @torch.no_grad()
    def evaluate():
        model.eval()
        return loss_on(batches[-1]).item()

    before = evaluate()
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    for step in range(args.steps):
        start = time.perf_counter()
        loss = loss_on(batches[step % max(len(batches) - 1, 1)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(f"step {step + 1}/{args.steps}  loss {loss.item():.9g}  {seconds:.1f} s", flush=True)
    after = evaluate()
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)

    print(f"Loss on {'held-out' if len(batches) > 1 else 'the'} text: {before:.9g} before, {after:.9g} after")
    print(f"Saved to {args.output}")
    print(f"Peak RSS: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")
    if not args.plain:
        print(manager.report())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=512, help="in each step")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--plain", action="store_true", help="run the same without torchspill")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 2:
        parser.error("--steps must be at least 1, and --tokens at least 2")
    try:
        main(arguments)
    except (torchspill.TorchspillError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
