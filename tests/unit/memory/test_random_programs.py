"""Random programs that train a paged model beside a plain one, among aliases, hooks, threads and savers."""

import contextlib
import copy
import ctypes
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.autograd.graph import get_gradient_edge
from torch.utils.dlpack import to_dlpack

import torchspill

from support import KIB, THOROUGH, assert_same_bits, evict_all, inside, is_paged, ordinary
from support.models import MLP

WIDTH, DEPTH, BUDGET = 64, 3, 96 * KIB
WRITES = {
    "scale": lambda t: t.mul_(0.75),
    "fill": lambda t: t.fill_(0.125),
    "part": lambda t: t[len(t) // 2 :].sub_(0.25),
    "index": lambda t: t.index_fill_(0, torch.tensor([1]), 0.5),
}
index = st.integers(0, 99)
parameter_index = st.integers(0, 2 * DEPTH - 1)
writes = st.sampled_from(list(WRITES))


def pick(items, which):
    return items[which % len(items)]


def floats_at(address, like):
    return torch.frombuffer((ctypes.c_char * like.nbytes).from_address(address), dtype=like.dtype).view(
        like.shape
    )


class Side:
    """One of the two runs."""

    def __init__(self, model):
        self.model, self.parameters = model, list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=0.01, fused=True)
        self.seen = []

    def state(self):
        moments = self.optimizer.state_dict()["state"]
        return dict(self.model.state_dict()) | {
            f"{number}.{name}": value for number, state in moments.items() for name, value in state.items()
        }


class Twins(RuleBasedStateMachine):
    """Values are compared only by a rule and at the end, as reading them runs the updates that wait."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        model = MLP(WIDTH, DEPTH)
        self.sides = self.paged, self.plain = Side(copy.deepcopy(model)), Side(model)
        self.manager, self.cleanup = None, contextlib.ExitStack()

    def manage(self):
        self.manager = torchspill.manage(self.paged.model, BUDGET)

    def run(self, action):
        for side in self.sides:
            action(side)

    @rule(seed=index, update=st.booleans(), set_to_none=st.booleans())
    def train(self, seed, update, set_to_none):
        def step(side):
            batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
            (loss := side.model(batch).square().mean()).backward()
            side.seen.append(loss.item())
            if update:
                side.optimizer.step()
                side.optimizer.zero_grad(set_to_none)

        self.run(step)

    @rule(which=parameter_index, how=writes)
    def write(self, which, how):
        self.run(lambda side: WRITES[how](side.parameters[which].detach()))

    @rule()
    def evict(self):
        evict_all(self.manager)

    @rule()
    def compare(self):
        assert_same_bits(
            *([side.seen, side.state(), [p.grad for p in side.parameters]] for side in self.sides)
        )

    @invariant()
    def ledger_is_right(self):
        inside.assert_ledger_matches_blocks(self.manager)
        assert self.manager.stats().peak_bytes["cpu"] <= BUDGET

    def finish(self):
        """Checks and lets go of what the program still holds."""

    def teardown(self):
        with self.cleanup:
            if self.manager:
                self.train(0, update=True, set_to_none=False)
                self.finish()
                self.evict()
                assert all(map(is_paged, self.paged.parameters))
                assert self.manager.stats().pinned_bytes == self.manager.stats().shared_bytes == 0
                self.compare()
                assert self.manager.stats().bytes_read > 0


def view_without_a_graph(parameter):
    with torch.no_grad():
        return parameter[3:]


ALIASES = {
    "numpy": lambda side, which: side.parameters[which].detach().numpy(),
    "part by numpy": lambda side, which: side.parameters[which].data[5:].numpy()[::2],
    "view": lambda side, which: view_without_a_graph(side.parameters[which]),
    "view with a graph": lambda side, which: side.parameters[which].t(),
    "detach": lambda side, which: side.parameters[which].detach(),
    "data": lambda side, which: side.parameters[which].data,
    "state dict": lambda side, which: list(side.model.state_dict().values())[which],
    "storage": lambda side, which: side.parameters[which].untyped_storage(),
    "dlpack": lambda side, which: torch.from_dlpack(side.parameters[which].detach()),
    "capsule": lambda side, which: torch.from_dlpack(to_dlpack(side.parameters[which].detach())),
    "numpy by dlpack": lambda side, which: np.from_dlpack(side.parameters[which].detach()),
}
aliases = st.tuples(st.sampled_from(list(ALIASES)), parameter_index)


def as_tensor(alias):
    if isinstance(alias, np.ndarray):
        # Older NumPy marks what it gets by DLPack as read-only.
        return (
            torch.from_numpy(alias)
            if alias.flags.writeable
            else floats_at(alias.ctypes.data, torch.empty(alias.shape))
        )
    return alias.detach() if isinstance(alias, torch.Tensor) else torch.empty(0).set_(alias)


class Aliases(Twins):
    @initialize(earlier=st.lists(aliases, min_size=2, max_size=6))
    def start(self, earlier):
        self.held = []
        for alias in earlier:
            self.take(alias)
        self.manage()

    @rule(alias=aliases)
    def take(self, alias):
        kind, which = alias
        self.held.append([ALIASES[kind](side, which) for side in self.sides])

    @precondition(lambda self: self.held)
    @rule(which=index, how=writes)
    def write_through(self, which, how):
        for alias in pick(self.held, which):
            WRITES[how](as_tensor(alias))

    @rule()
    def read_through(self):
        for pair in self.held:
            assert_same_bits(*map(as_tensor, pair))

    @precondition(lambda self: self.held)
    @rule(which=index)
    def drop(self, which):
        del self.held[which % len(self.held)]

    def finish(self):
        self.evict()
        self.read_through()
        self.held.clear()


def on_the_tensor(parameter, note):
    return parameter.register_hook(lambda gradient: note(gradient) * 0.5 + 0.125), None


def after_accumulation(parameter, note):
    def descend(parameter):
        parameter.detach().sub_(note(parameter.grad), alpha=0.125)

    return parameter.register_post_accumulate_grad_hook(descend), None


def before_the_accumulator(parameter, note):
    node = get_gradient_edge(parameter).node
    return node.register_prehook(lambda gradients: (note(gradients[0]) - 0.25,)), node


def after_the_accumulator(parameter, note):
    def scale(*_):
        note(parameter.grad).mul_(0.75)

    node = get_gradient_edge(parameter).node
    return node.register_hook(scale), node


# Each gives its handle, and what must live for it to run. They do not commute, so their order shows.
HOOKS = [on_the_tensor, after_accumulation, before_the_accumulator, after_the_accumulator]
hooks = st.tuples(st.sampled_from(HOOKS), parameter_index)


class Hooks(Twins):
    @initialize(earlier=st.lists(hooks, min_size=2, max_size=6), has_trained=st.booleans())
    def start(self, earlier, has_trained):
        self.held = []
        for hook in earlier:
            self.register(hook)
        if has_trained:
            self.train(0, update=False, set_to_none=True)
        self.manage()

    @rule(hook=hooks)
    def register(self, hook):
        register, which = hook

        def on(side):
            def note(gradient):
                side.seen.append([register.__name__, which, ordinary(gradient)])
                return gradient

            return register(side.parameters[which], note)

        self.held.append([on(side) for side in self.sides])

    @precondition(lambda self: self.held)
    @rule(which=index)
    def remove(self, which):
        for handle, _ in self.held.pop(which % len(self.held)):
            handle.remove()


class Threads(Twins):
    """Each action ends before the next starts, so a run repeats. Loans overlap, and end in any order."""

    @initialize(first=st.lists(st.tuples(index, parameter_index), min_size=2, max_size=4))
    def start(self, first):
        self.threads = [self.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        self.current, self.loans = self.threads[0], []
        self.manage()
        for thread, which in first:
            self.enter(thread, which)

    def run(self, action):
        self.current.submit(super().run, action).result()

    @rule(thread=index)
    def switch(self, thread):
        self.current = pick(self.threads, thread)

    @rule(thread=index, which=parameter_index)
    def enter(self, thread, which):
        # Few tensors, so that loans often share one, and ops still have room.
        which, thread, loan = which % 3, pick(self.threads, thread), contextlib.ExitStack()
        parameter = self.paged.parameters[which]
        thread.submit(loan.enter_context, self.manager.resident(parameter)).result()
        self.cleanup.callback(loan.close)
        self.loans.append((thread, loan, which, thread.submit(parameter.data_ptr).result()))

    @precondition(lambda self: self.loans)
    @rule(which=index)
    def leave(self, which):
        thread, loan, _, _ = self.loans.pop(which % len(self.loans))
        thread.submit(loan.close).result()

    @precondition(lambda self: self.loans)
    @rule(which=index, how=writes)
    def write_by_address(self, which, how):
        _, _, which, address = pick(self.loans, which)
        plain = self.plain.parameters[which].detach()
        for tensor in (floats_at(address, plain), plain):
            WRITES[how](tensor)

    @invariant()
    def addresses_hold_the_values(self):
        lent = {which: self.plain.parameters[which] for _, _, which, _ in self.loans}
        # First, as reading an address that dangles could end the process.
        assert self.manager.stats().pinned_bytes >= sum(plain.nbytes for plain in lent.values())
        for _, _, which, address in self.loans:
            assert self.paged.parameters[which].data_ptr() == address
            assert_same_bits(floats_at(address, lent[which]), lent[which])

    def finish(self):
        while self.loans:
            self.leave(0)
            self.evict()
            self.addresses_hold_the_values()


def by_torch(side, path):
    torch.save(side.state(), path)
    return lambda like: torch.load(path, weights_only=True)


def by_safetensors(side, path):
    safetensors.torch.save_file(side.state(), path)
    return lambda like: safetensors.torch.load_file(path)


def read_by_dcp(path, like):
    state = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def by_dcp(side, path):
    dcp.save(side.state(), checkpoint_id=path, no_dist=True)
    return lambda like: read_by_dcp(path, like)


def by_async_dcp(side, path):
    saving = dcp.async_save(side.state(), checkpoint_id=path, no_dist=True)

    def read(like):
        saving.result()
        return read_by_dcp(path, like)

    return read


def by_torchspill(side, path):
    torchspill.save_checkpoint(path, side.model, side.optimizer)

    def read(like):
        fresh = Side(MLP(WIDTH, DEPTH))
        torchspill.load_checkpoint(path, fresh.model, fresh.optimizer)
        return fresh.state()

    return read


SAVERS = [by_torch, by_safetensors, by_dcp, by_async_dcp, by_torchspill]


class Savers(Twins):
    """Files are read at the end, so the program goes on beside a save in the background."""

    @initialize(order=st.permutations(SAVERS))
    def start(self, order):
        self.folder, self.saves = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())), []
        self.manage()
        self.savers = itertools.cycle(order)  # So that a few programs use them all.
        self.train(0, update=True, set_to_none=True)
        self.save()

    @rule()
    def save(self):
        saver = next(self.savers)
        read = saver(self.paged, self.folder / str(len(self.saves)))
        self.saves.append((saver.__name__, read, copy.deepcopy(self.plain.state())))

    def finish(self):
        while len(self.saves) < len(SAVERS):
            self.save()
            self.train(1, update=True, set_to_none=True)
        for name, read, expected in self.saves:
            assert_same_bits(*(sorted(state.items()) for state in (read(expected), expected)), name)


@pytest.mark.filterwarnings("ignore:.*share memory with", "ignore:torch.distributed is")
@pytest.mark.parametrize(("program", "examples"), [(Aliases, 12), (Hooks, 8), (Threads, 8), (Savers, 4)])
def test_the_paged_run_equals_the_plain_one(program, examples):
    run_state_machine_as_test(
        program, settings=settings(max_examples=examples * (10 if THOROUGH else 1), stateful_step_count=15)
    )
