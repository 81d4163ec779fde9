"""Trains a Llama that is sharded by FSDP2 and paged on each rank. Run it again, and it resumes.

    torchrun --nproc-per-node 2 examples/distributed.py

It learns to count in steps of a stride that it must read from the first tokens, so it needs no data.
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import torchspill

VOCABULARY = 256


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget", default="32MiB", help="for each rank")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10, help="to take in this run")
    parser.add_argument("--checkpoint", default="checkpoints/distributed", help="a folder that all ranks see")
    return parser.parse_args()


def batch():
    start, stride = torch.randint(VOCABULARY, (8, 1)), torch.randint(1, 3, (8, 1))
    return (start + stride * torch.arange(32)) % VOCABULARY


def main(args):
    torch.ones(1).cos()  # Sets MKL up on one thread. Otherwise, rarely, two runs differ in the last bits.
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    say = print if rank == 0 else lambda text: None

    torch.manual_seed(0)  # Every rank builds the same model, and keeps its own shard.
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1408,
        num_attention_heads=8,
        num_hidden_layers=args.layers,
        use_cache=False,
    )
    manager = torchspill.Manager(args.budget)
    with manager.init():
        model = LlamaForCausalLM(config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    torch.manual_seed(1 + rank)
    first = 0
    try:
        extra = torchspill.load_checkpoint(args.checkpoint, model, optimizer)
    except FileNotFoundError:
        say(f"There is no checkpoint at {args.checkpoint}, so this starts anew.")
    else:
        first = extra["step"]
        if extra["rank"] == rank:  # A rank that is new gets rank 0's, and must not repeat its batches.
            torch.set_rng_state(extra["rng"])

    for step in range(first, first + args.steps):
        tokens = batch()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.4f}")

    extra = {"step": first + args.steps, "rank": rank, "rng": torch.get_rng_state()}
    torchspill.save_checkpoint(args.checkpoint, model, optimizer, extra)
    say(manager.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(parse_arguments())
