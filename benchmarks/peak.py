"""The peak RSS of one step on SmolLM2-135M in 256 MiB, beside the report's. It exits with 1 on a miss.

sft     A step of TRL's SFTTrainer on 4,096 tokens, with the chunked loss. Needs `pip install trl`.
growth  A plain loop on 512 tokens with random weights, and then with ten times the tokens, words or layers.
"""

import argparse
import json
import subprocess
import sys
import tempfile

import torch
import transformers

import torchspill
from torchspill import _libc
from torchspill._sizes import MIB

MODEL = "HuggingFaceTB/SmolLM2-135M"
MOST_MIB_OF_SFT = 1400
USUAL = {"tokens": 512, "words": 49152, "layers": 4}


def sft_step(manager):
    import datasets
    import trl

    model = torchspill.hf.from_pretrained(MODEL, manager, dtype=torch.float32)
    torchspill.hf.use_chunked_loss(model)
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(1000, (1, 4096)).tolist()})
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 1, "max_length": 4096, "use_cpu": True, "bf16": False, "save_strategy": "no"}
        trl.SFTTrainer(model, trl.SFTConfig(folder, **options), train_dataset=data).train()


def plain_steps(manager, tokens, words, layers, chunked):
    config = transformers.AutoConfig.from_pretrained(MODEL, vocab_size=words, num_hidden_layers=layers)
    with manager.init():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if chunked:
        torchspill.hf.use_chunked_loss(model)
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(words, (1, tokens))
    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    with torch.no_grad():  # The update runs here.
        model(input_ids=batch[:, :1])


def measure_here(settings):
    manager = torchspill.Manager("256MiB")
    plain_steps(manager, **settings) if settings else sft_step(manager)
    stats, seen = manager.stats(), _libc.peak_resident_bytes()
    print(manager.report(), file=sys.stderr)
    print(json.dumps([seen / MIB, (stats.budget_bytes["cpu"] + stats.overhead_bytes) / MIB]))


def measure(**settings):
    """The peak, and whether the report is within 5% of it."""
    command = [sys.executable, __file__, "--here", json.dumps(settings)]
    seen, told = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    print(f"{settings or 'SFT'}: the system saw {seen:,.0f} MiB, and the report says {told:,.0f}", flush=True)
    return seen, abs(told / seen - 1) <= 0.05


def sft():
    seen, is_true = measure()
    return is_true and seen < MOST_MIB_OF_SFT


def growth():
    sizes = [USUAL, *(USUAL | {name: 10 * size} for name, size in USUAL.items())]
    results = [measure(**size, chunked=chunked) for size in sizes for chunked in (False, True)]
    return all(is_true for _, is_true in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", nargs="?", choices=["sft", "growth"], default="growth")
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here is not None:
        measure_here(arguments.here)
    else:
        sys.exit(0 if {"sft": sft, "growth": growth}[arguments.case]() else 1)
