"""Trains under every fault at once, beside a plain twin. It exits with 1 at the first wrong result.

The disk is slow at random, moves only part of what it is asked to, fails, fills and empties. Batches change
shape, come from forked workers, and now and then raise in mid-step. A second thread reads the weights.
A step ends in the twin's bits or in a named error, and the process does not grow.
"""

import argparse
import copy
import errno
import faulthandler
import gc
import itertools
import os
import random
import sys
import threading
import time
from collections import Counter

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader
from warm_up import warm_up_mkl

import torchspill

WIDTH, PAGE, SECONDS_UNTIL_HUNG, STEPS_OF_AN_EPOCH = 96, 4096, 120, 50


class Planted(Exception):
    pass


class FaultyDisk:
    """Stands in for the two calls by which the spill file is read and written."""

    def __init__(self, seed, counts):
        self.failure = None  # The name of a call, and an errno.
        self._chance, self._counts = random.Random(seed), counts
        self._calls = {"preadv": os.preadv, "pwritev": os.pwritev}
        os.preadv, os.pwritev = (lambda *args, name=name: self._move(name, *args) for name in self._calls)

    def _move(self, name, descriptor, buffers, offset):
        draw, (failing, code) = self._chance.random(), self.failure or (None, None)
        if name == failing and (code == errno.ENOSPC or draw < 0.2):
            raise OSError(code, os.strerror(code))
        if draw > 0.98:
            self._counts["delays"] += 1
            time.sleep(self._chance.random() / 200)
        elif draw > 0.9 and len(buffers[0]) > PAGE:
            self._counts["short transfers"] += 1
            buffers = [buffers[0][:PAGE]]
        return self._calls[name](descriptor, buffers, offset)


class Tripwire(nn.Module):
    armed = None

    def forward(self, x):
        if self.armed == "forward":
            raise Planted
        if self.armed == "backward":
            x.register_hook(self._trip)
        return x

    def _trip(self, _):
        raise Planted


class Trainer:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def gradients(self, batch):
        self.optimizer.zero_grad()
        loss = (self.model(batch) - batch).square().mean()
        loss.backward()
        return loss.item()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()

    def state(self):
        moments = (value for state in self.optimizer.state.values() for value in state.values())
        return [tensor.tolist() for tensor in (*self.model.parameters(), *moments)]


class Reader(threading.Thread):
    """Reads a frozen weight, whose values it knows, and weights that are being trained."""

    def __init__(self, model, expected, counts):
        super().__init__(daemon=True)
        self.stop, self.problem = threading.Event(), None
        self._model, self._expected, self._counts = model, expected, counts

    def run(self):
        for weight in itertools.cycle(list(self._model.parameters())):
            if self.stop.wait(0.005):
                return
            try:
                with torch.no_grad():
                    if not (torch.equal(self._model[0].weight, self._expected) and weight.sum().isfinite()):
                        self.problem = "a wrong value"
                self._counts["reads by the second thread"] += 1
            except torchspill.SpillError:
                self._counts["disk errors in the second thread"] += 1
            except Exception as error:
                self.problem = repr(error)


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        sizes = torch.randint(1, 100, (STEPS_OF_AN_EPOCH,), generator=generator).tolist()
        epoch = [torch.randn(rows, WIDTH, generator=generator) for rows in sizes]
        yield from DataLoader(epoch, None, num_workers=2, multiprocessing_context="fork", generator=generator)


def take_step(paged, plain, batch, disk, chance, counts):
    """A step that fails is taken again once the fault has passed, as a user would."""
    wire = next(module for module in paged.model if isinstance(module, Tripwire))
    wire.armed = chance.choices([None, "forward", "backward"], [18, 1, 1])[0]
    failures = [None, ("preadv", errno.EIO), ("pwritev", errno.EIO), ("pwritev", errno.ENOSPC)]
    disk.failure = chance.choices(failures, [12, 1, 1, 1])[0]
    for _ in range(10):
        try:
            loss = paged.gradients(batch)
            disk.failure = None
            # An update that fails is half done, as in plain PyTorch. So what has already failed is met first.
            with paged.manager._pager.exclusive():
                paged.manager._pager.ram.settle_all()
            break
        except (Planted, torchspill.SpillError) as error:
            counts["planted exceptions" if isinstance(error, Planted) else "disk errors"] += 1
            wire.armed = disk.failure = None
    else:
        sys.exit("A step kept failing after its fault had passed.")
    if loss != plain.gradients(batch):
        sys.exit("The losses differ.")
    paged.update()
    plain.update()


def footprint(manager):
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    return {
        # The system may take back the libraries' pages, which would hide as much growth.
        "anonymous RSS in KiB": (memory.rss - memory.shared) >> 10,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "disk in KiB": manager.stats().peak_bytes["disk"] >> 10,
    }


def soak(steps, seed):
    warm_up_mkl()
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    layers = [part for _ in range(6) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model = nn.Sequential(*layers[:6], Tripwire(), *layers[6:])
    model[0].requires_grad_(False)
    plain, paged, counts = Trainer(copy.deepcopy(model)), Trainer(model), Counter()
    paged.manager = torchspill.manage(model, "192KiB")
    disk, chance, footprints = FaultyDisk(seed, counts), random.Random(seed), []
    (reader := Reader(model, plain.model[0].weight, counts)).start()
    for step, batch in enumerate(itertools.islice(batches(seed), steps)):
        faulthandler.dump_traceback_later(SECONDS_UNTIL_HUNG, exit=True)
        take_step(paged, plain, batch, disk, chance, counts)
        if reader.problem:
            sys.exit(f"The second thread met {reader.problem}.")
        # At the same point of each epoch, while its workers are still there.
        if step % STEPS_OF_AN_EPOCH == STEPS_OF_AN_EPOCH // 2:
            if paged.state() != plain.state():
                sys.exit(f"The weights or the optimizer's state differ after step {step}.")
            footprints.append(footprint(paged.manager))
    reader.stop.set()
    reader.join()
    if paged.state() != plain.state() or paged.manager.stats().pinned_bytes:
        sys.exit("At the end the state differs, or something is still pinned.")
    print(f"{steps:,} steps gave the plain run's bits, through:")
    print("\n".join(f"  {count:>9,} {what}" for what, count in sorted(counts.items())))
    return footprints


def has_not_grown(footprints):
    """The last half against the first. Holes in the spill file, and malloc's, may vary a little."""
    half, steady = len(footprints) // 2, True
    for name, slack in {
        "anonymous RSS in KiB": 4096,
        "threads": 0,
        "descriptors": 0,
        "disk in KiB": 256,
    }.items():
        early, late = (max(each[name] for each in part) for part in (footprints[:half], footprints[half:]))
        steady &= late <= early + slack
        print(f"{name}: {early:,}, then {late:,}{'' if late <= early + slack else ', which has GROWN'}")
    return steady


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 2 * STEPS_OF_AN_EPOCH:
        parser.error(f"--steps must be at least {2 * STEPS_OF_AN_EPOCH}.")
    sys.exit(0 if has_not_grown(soak(args.steps, args.seed)) else 1)
