"""The large Llama of train.py, paged, beside in-memory training and FSDP2's CPU offload."""

import gc
from collections import Counter

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from training.side import build_model
from training.turns import LARGE, Side

import torchspill
from on_gpu.timing import now, seconds_of

from devices import DEVICE, cuda, process_group

FULL = Side("full", **LARGE, batch=16, length=2048, checkpointing=True, budget="8GiB")
TINY = FULL.but("tiny", layers=2, hidden=64, intermediate=128, heads=2, vocabulary=64, batch=1, length=16)
WARM_UP, MOST_OVER_THE_FLOOR = 3, 1.15


def _link_speeds(nbytes):
    """Up and down, in bytes a second."""
    device = torch.zeros(nbytes, dtype=torch.uint8, device=DEVICE)
    host = device.cpu().pin_memory()
    copies = (lambda: device.copy_(host, non_blocking=True), lambda: host.copy_(device, non_blocking=True))
    return [nbytes / seconds_of(copy, 3) for copy in copies]


def _built(side):
    gc.collect()
    torch.manual_seed(0)
    with DEVICE:
        return build_model(side)


def _train(name, model, side, steps, reading=dict):
    """A step's mean seconds, and its mean change in each ``reading()``: in all, and in the backward pass.

    The clock stops only after the last step, so each timed step holds one whole update.
    """
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    generator, whole, backward = torch.Generator().manual_seed(0), Counter(), Counter()
    tokens = torch.randint(side.vocabulary, (side.batch, side.length), generator=generator).to(DEVICE)
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            cuda.reset_peak_memory_stats()
            backward.clear()
            whole.subtract({"step": now(), **reading()})
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        backward.subtract(reading())
        loss.backward()
        backward.update(reading())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    whole.update({"step": now(), **reading()})
    seconds, peak = whole["step"] / steps, cuda.max_memory_allocated() / 2**30
    print(f"{name:<28}{seconds:>10.2f}{peak:>12.1f}{loss.item():>12.4f}", flush=True)
    return seconds, *({key: value / steps for key, value in each.items()} for each in (whole, backward))


def _paged(side, steps):
    manager = torchspill.manage(model := _built(side), side.budget)

    def traffic():
        stats = manager.stats()
        return {"up": stats.bytes_uploaded, "down": stats.bytes_downloaded}

    results = _train(f"torchspill, {side.budget}", model, side, steps, traffic)
    report = manager.report()
    manager.close(discard=True)
    return *results, report


def _offloaded(side, steps, name, precision):
    with process_group() as mesh:
        model = _built(side)
        for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=CPUOffloadPolicy())
        return _train(name, model, side, steps)[0]


def run(tiny):
    """Prints the table, and returns whether each target was met."""
    side, steps = (TINY.but("tiny", budget="256KiB"), 1) if tiny else (FULL, 4)
    up, down = _link_speeds(1 << (12 if tiny else 29))
    print(f"\nTraining, at {side.batch * side.length:,} tokens a step.")
    print(f"{'':<28}{'s a step':>10}{'GPU, GiB':>12}{'last loss':>12}")
    plain, _, plain_backward = _train("In memory", _built(side), side, steps, lambda: {"seconds": now()})
    paged, moved, moved_backward, report = _paged(side, steps)
    # Its best setting: the casts that autocast would make are made once, in the gather.
    in_halves = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    offloaded = _offloaded(side, min(steps, 2), "FSDP2 with CPU offload", in_halves)

    def least(compute, traffic):
        return max(compute, traffic["up"] / up, traffic["down"] / down)

    rest = {way: moved[way] - moved_backward[way] for way in moved_backward}
    floor = least(plain_backward["seconds"], moved_backward) + least(plain - plain_backward["seconds"], rest)
    print(f"\n{report}\nThe link moves {up / 1e9:.1f} GB/s up and {down / 1e9:.1f} down.")
    print(f"A step moves {moved['up'] / 1e9:.1f} GB up and {moved['down'] / 1e9:.1f} down.")
    targets = {
        f"{offloaded / paged:.2f} times as fast as FSDP2's offload": paged < offloaded,
        f"{paged / floor:.2f} times the floor of {floor:.2f} s": paged <= MOST_OVER_THE_FLOOR * floor,
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return list(targets.values())
