"""One side of benchmarks/gpu_modelled.py, on the stand-in. It prints its figures as JSON."""

import contextlib
import json
import os
import statistics
import sys
import time

import torch

import torchspill
from on_gpu.llama import FULL, WARM_UP, Loop, built, offloaded_by_fsdp

import stand_in

STEPS = 9


def with_lora(model):
    import peft

    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def measure(loop):
    """The medians over a few steps."""
    steps = []
    for _ in range(WARM_UP + STEPS):
        torch.cuda.reset_peak_memory_stats()
        host, clock = time.process_time(), stand_in.now()
        with stand_in.counting() as calls:
            loop.forward().backward()
            loop.update()
            torch.cuda.synchronize()
        times = {"host": time.process_time() - host, "step": stand_in.now() - clock}
        steps.append(vars(calls) | times | {"peak": torch.cuda.max_memory_allocated()})
    return {name: statistics.median(step[name] for step in steps[WARM_UP:]) for name in steps[0]}


def run(engine, sizes, card, lora, host_gb_per_s, options):
    stand_in.keep_time(host_gb_per_s)
    side = FULL.but(engine, **sizes)
    model = built(side)  # On the default card, which holds it whole.
    layers, model = model.model.layers, with_lora(model) if lora else model
    with contextlib.ExitStack() as stack:
        if engine == "fsdp":
            stack.enter_context(offloaded_by_fsdp(model, layers, "gloo"))
        torch.cuda.empty_cache()
        stack.enter_context(stand_in.changed_card(**card))
        if engine == "paged":
            stack.callback(torchspill.manage(model, **options).close, discard=True)
        return measure(Loop(model, side)) | {"parameters": sum(each.numel() for each in model.parameters())}


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # Tearing the model down would only take time.
