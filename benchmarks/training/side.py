"""One side's process. For each line of input it takes a step, and prints what it measured."""

import contextlib
import json
import os
import resource
import sys
import time

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from warm_up import warm_up_mkl

from training.turns import Side


def build_model(side):
    config = LlamaConfig(
        num_hidden_layers=side.layers,
        hidden_size=side.hidden,
        intermediate_size=side.intermediate,
        num_attention_heads=side.heads,
        vocab_size=side.vocabulary,
    )
    model = LlamaForCausalLM(config)
    if side.checkpointing:
        model.gradient_checkpointing_enable()
    if side.ranks > 1:
        for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (side.ranks,)))
    return model


class Plain:
    def __init__(self, side):
        self.model = build_model(side)
        options = {} if side.adamw == "default" else {side.adamw: True}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=side.learning_rate, **options)

    def backward(self, loss):
        loss.backward()

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def counters(self):
        return {}

    def close(self):
        return {}


class Paged(Plain):
    """A step's update runs in the next step's forward pass, so each timed step holds one whole update."""

    def __init__(self, side):
        import torchspill

        self.manager = torchspill.Manager(
            side.budget, eviction=side.eviction, spill_dir=side.spill_dir, checksums=side.checksums
        )
        with self.manager.init():
            super().__init__(side)
        self._side, self._timings = side, {}
        if side.resume_from:
            start = time.perf_counter()
            torchspill.load_checkpoint(side.resume_from, self.model, self.optimizer)
            self._timings["load_seconds"] = time.perf_counter() - start

    def update(self):
        super().update()
        # Or they would finish off the clock, during another side's turn.
        with self.manager._pager.exclusive():
            self.manager._pager.ram.settle_all()

    def counters(self):
        stats = self.manager.stats()
        return {name: getattr(stats, name) for name in ("bytes_read", "bytes_written", "stall_seconds")}

    def close(self):
        import torchspill

        if self._side.save_to:
            start = time.perf_counter()
            torchspill.save_checkpoint(self._side.save_to, self.model, self.optimizer)
            self._timings["save_seconds"] = time.perf_counter() - start
        print(self.manager.report(), file=sys.stderr)
        return self._timings


def engine_for(side):
    if side.weights is not None:
        from training.adapters import ENGINES

        return ENGINES[side.engine](side)
    if side.engine == "deepspeed":
        from training.zero_infinity import ZeroInfinity

        return ZeroInfinity(side, build_model)
    return {"plain": Plain, "paged": Paged}[side.engine](side)


def take_step(engine, tokens):
    def reading():
        return {"seconds": time.perf_counter(), **engine.counters()}

    start = reading()
    loss = engine.model(input_ids=tokens, labels=tokens).loss
    forward = reading()
    engine.backward(loss)
    backward = reading()
    engine.update()
    end = reading()
    step = {"loss": loss.item()}
    for name in start:
        step[name] = end[name] - start[name]
        step[f"forward_{name}"] = forward[name] - start[name]
        step[f"backward_{name}"] = backward[name] - forward[name]
    return step


def rounding(side):
    if side.activations is None:
        return contextlib.nullcontext()
    from torchspill import quant  # A peer's environment lacks it.

    return quant.activations(side.activations)


def main(side, rank, store):
    # Libraries print too, and only answers may reach the parent.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warm_up_mkl()
    torch.set_num_threads(side.threads)
    if side.ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=side.ranks)
    torch.manual_seed(0)
    engine, generator = engine_for(side), torch.Generator().manual_seed(0)
    print("{}", file=answers)
    for _ in sys.stdin:
        if side.fixed_batch:
            generator.manual_seed(0)
        tokens = torch.randint(side.vocabulary, (side.batch, side.length), generator=generator)
        with rounding(side):
            print(json.dumps(take_step(engine, tokens.chunk(side.ranks)[rank])), file=answers)
    timings = engine.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(timings | {"rss_mib": peak}), file=answers)


if __name__ == "__main__":
    main(Side(**json.loads(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
