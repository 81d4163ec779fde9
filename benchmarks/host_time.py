"""The training thread's CPU time, paged over plain. It exits with 1 if a target is missed.

full, lora, token         Full training, LoRA, and one token without gradients, on a Llama so narrow that its
                          kernels cost next to nothing. So this is the time that a GPU would wait for.
smol-lora, smol-generate  SmolLM2-135M: a LoRA step of 128 tokens, and 16 new tokens.
"""

import argparse
import multiprocessing
import statistics
import sys
import time

import peft
import torch
import transformers
from warm_up import warm_up_mkl

import torchspill

NARROW = {"1GiB": 1.5, "2MiB": 4}
# For each job, its budgets and their targets.
TARGETS = dict.fromkeys(("full", "lora", "token"), NARROW)
TARGETS |= {"smol-lora": {"4GiB": 1.1}, "smol-generate": {"4GiB": 1.2}}
STEPS_TO_WARM_UP = 4


class Job:
    def __init__(self, name, budget):
        torch.manual_seed(0)
        if name.startswith("smol"):
            load = transformers.AutoModelForCausalLM.from_pretrained
            self.model = load("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
        else:
            sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 256}
            self.model = transformers.LlamaForCausalLM(
                transformers.LlamaConfig(num_hidden_layers=32, **sizes)
            )
        if name.endswith("lora"):
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=16, target_modules="all-linear"))
        self.manager = budget and torchspill.manage(self.model, budget)
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, fused=True)
        self.tokens = torch.randint(256, (1, 128 if name == "smol-lora" else 32))
        self.run = {"token": self.infer, "smol-generate": self.generate}.get(name, self.train)

    def train(self):
        loss = self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    @torch.no_grad()
    def infer(self):
        return self.model(input_ids=self.tokens[:, :1], use_cache=False).logits

    def generate(self):
        return self.model.generate(self.tokens[:, :4], min_new_tokens=16, max_new_tokens=16, pad_token_id=0)


def serve(connection):
    """Each side has a process, since a manager's hooks would slow the plain side's modules too."""
    warm_up_mkl()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    job = None
    for order in iter(connection.recv, None):
        if order != "step":
            if job and job.manager:
                job.manager.close(discard=True)
            job = Job(*order)
            continue
        start = time.thread_time()
        result = job.run()
        connection.send((time.thread_time() - start, result.tolist()))


def step(side):
    side.send("step")
    return side.recv()


def main(args):
    context, sides, met = multiprocessing.get_context("spawn"), [], True
    for _ in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs,), daemon=True).start()
        theirs.close()
        sides.append(ours)
    print(f"{'':<16}{'budget':>8}{'plain, ms':>12}{'paged':>10}{'ratio':>8}{'target':>8}")
    for job in args.jobs:
        for budget, target in list(TARGETS[job].items())[: 1 if args.resident else None]:
            for side, given in zip(sides, (None, budget), strict=True):
                side.send((job, given))
            turns = [[step(side) for side in sides] for _ in range(STEPS_TO_WARM_UP + args.steps)]
            if any(plain[1] != paged[1] for plain, paged in turns):
                sys.exit(f"{job} in {budget} differs from plain PyTorch.")
            times = [(plain[0] * 1000, paged[0] * 1000) for plain, paged in turns[STEPS_TO_WARM_UP:]]
            plain, paged = map(statistics.median, zip(*times, strict=True))
            ratio = statistics.median(paged / plain for plain, paged in times)
            missed = "" if ratio <= target else "  MISSED"
            print(
                f"{job:<16}{budget:>8}{plain:>12.1f}{paged:>10.1f}{ratio:>8.2f}{target:>8}{missed}",
                flush=True,
            )
            met &= not missed
    for side in sides:
        side.send(None)
    return 0 if met else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--resident", action="store_true", help="leave out the budgets that spill")
    sys.exit(main(parser.parse_args()))
