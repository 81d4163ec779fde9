"""The large Llama, paged, beside in-memory training or FSDP2's CPU offload."""

import time
from collections import Counter

import torch
from torch import cuda

import torchspill
from on_gpu.llama import FULL, TINY, WARM_UP, Loop, built, offloaded_by_fsdp
from on_gpu.timing import now, seconds_of

from devices import DEVICE, IS_STAND_IN

MOST_OVER_THE_FLOOR = 1.15


def _link_speeds(nbytes):
    """Up and down, in bytes a second."""
    device = torch.zeros(nbytes, dtype=torch.uint8, device=DEVICE)
    host = device.cpu().pin_memory()
    copies = (lambda: device.copy_(host, non_blocking=True), lambda: host.copy_(device, non_blocking=True))
    return [nbytes / seconds_of(copy, 3) for copy in copies]


def _train(name, model, side, steps, reading=dict):
    """A step's mean seconds, and its mean change in each ``reading()``: in all, and in the backward pass.

    The clock stops only after the last step, so each timed step holds one whole update.
    """
    loop, whole, backward = Loop(model, side), Counter(), Counter()
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            cuda.reset_peak_memory_stats()
            backward.clear()
            whole.subtract({"step": now(), **reading()})
        start, loss = time.perf_counter(), loop.forward()
        backward.subtract(reading())
        loss.backward()
        backward.update(reading())
        loop.update()
        print(f"  {name}: step {step + 1} was queued in {time.perf_counter() - start:.2f} s")
    whole.update({"step": now(), **reading()})
    seconds, peak = whole["step"] / steps, cuda.max_memory_allocated() / 2**30
    print(f"{name}: {seconds:.2f} s a step, {peak:.1f} GiB of the GPU, last loss {loss.item():.4f}")
    return seconds, *({key: value / steps for key, value in each.items()} for each in (whole, backward))


def _paged(side, steps):
    manager = torchspill.manage(model := built(side), side.budget)

    def traffic():
        stats = manager.stats()
        return {"up": stats.bytes_uploaded, "down": stats.bytes_downloaded}

    results = _train(f"torchspill, {side.budget}", model, side, steps, traffic)
    print(manager.report())
    manager.close(discard=True)
    return results


def _run_of(tiny):
    side, steps = (TINY, 1) if tiny else (FULL, 4)
    print(f"Training, at {side.batch * side.length:,} tokens a step.")
    return side, steps


def _judged(target, is_met):
    print(f"{target}: {'met' if is_met else 'MISSED'}")
    return [is_met]


def beside_the_floor(tiny):
    side, steps = _run_of(tiny)
    up, down = _link_speeds(1 << (12 if tiny else 29))
    print(f"The link moves {up / 1e9:.1f} GB/s up and {down / 1e9:.1f} down.")
    plain, _, plain_backward = _train("In memory", built(side), side, steps, lambda: {"seconds": now()})
    paged, moved, moved_backward = _paged(side, steps)
    print(f"A step moves {moved['up'] / 1e9:.1f} GB up and {moved['down'] / 1e9:.1f} down.")

    def least(compute, traffic):
        return max(compute, traffic["up"] / up, traffic["down"] / down)

    rest = {way: moved[way] - moved_backward[way] for way in moved_backward}
    floor = least(plain_backward["seconds"], moved_backward) + least(plain - plain_backward["seconds"], rest)
    return _judged(
        f"{paged / floor:.2f} times the floor of {floor:.2f} s", paged <= MOST_OVER_THE_FLOOR * floor
    )


def beside_fsdp(tiny):
    side, steps = _run_of(tiny)
    paged, *_ = _paged(side, steps)
    model = built(side)
    with offloaded_by_fsdp(model, model.model.layers, "gloo" if IS_STAND_IN else "cpu:gloo,cuda:nccl"):
        offloaded, *_ = _train("FSDP2 with CPU offload", model, side, min(steps, 2))
    return _judged(f"{offloaded / paged:.2f} times as fast as FSDP2's offload", paged < offloaded)
