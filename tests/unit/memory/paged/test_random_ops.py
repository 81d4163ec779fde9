"""Random ops, views and evictions, on paged tensors beside ordinary ones."""

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import torchspill

from support import KIB, THOROUGH, assert_same_bits, evict_all, inside, paged

BUDGET = 96 * KIB
VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t[len(t) // 3 :],
    lambda t: t[::2],
    lambda t: t.detach(),
    lambda t: t.data,
    lambda t: t.flatten(),
    lambda t: t.chunk(2)[-1],
]
RESULTS = [
    lambda t: t * 0.5 + 1,
    lambda t: t.clone(),
    lambda t: t.double().float(),
    lambda t: t.flip(0),
    lambda t: t.sort().values,
    lambda t: torch.zeros_like(t),
    lambda t: t.new_ones(1500),
    lambda t: torch.cat([t[:1], t[1:]]),
]
WRITES = [
    lambda t: t.mul_(0.75),
    lambda t: t.zero_(),
    lambda t: t.fill_(3),
    lambda t: t.copy_(torch.arange(t.numel()).view(t.shape)),
    lambda t: t.index_fill_(0, torch.tensor([0]), 7),
    lambda t: t.transpose_(0, -1),
    lambda t: torch._foreach_add_([t, t[:1]], 1),
    lambda t: torch.neg(t.clone(), out=t),
    lambda t: t.numpy().__iadd__(1),
    lambda t: setattr(t, "data", torch.arange(2000.0)),
]
PAIRED = [
    lambda a, b: a.lerp_(b, 0.25),
    lambda a, b: a.copy_(b),
    lambda a, b: a - b,
    lambda a, b: torch._foreach_maximum([a], [b])[0],
    lambda a, b: torch.add(a, b, out=b),
]
index = st.integers(0, 99)


class PagedBesideOrdinary(RuleBasedStateMachine):
    @initialize(eviction=st.sampled_from(["heap", "queue"]))
    def start(self, eviction):
        self.manager = torchspill.Manager(BUDGET, eviction=eviction)
        self.pairs = []
        for seed in range(6):
            self.add(70, 90, seed)
        inside.begin_pass(self.manager)  # From here on, ops can be deferred.

    def pick(self, which):
        return self.pairs[which % len(self.pairs)]

    @rule(rows=st.integers(1, 70), columns=st.integers(1, 90), seed=index)
    def add(self, rows, columns, seed):
        tensor = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
        self.pairs.append((paged(self.manager, tensor), tensor))

    @rule(which=index, op=st.sampled_from(VIEWS + RESULTS))
    def derive(self, which, op):
        self.pairs.append(tuple(map(op, self.pick(which))))

    @rule(which=index, op=st.sampled_from(WRITES))
    def write(self, which, op):
        for tensor in self.pick(which):
            op(tensor)

    @rule(target_index=index, source_index=index)
    def copy_between(self, target_index, source_index):
        for target, source in zip(self.pick(target_index), self.pick(source_index), strict=True):
            target.add_(source.flatten()[-1].clone())

    @rule(target_index=st.integers(0, 5), source_index=st.integers(0, 5), op=st.sampled_from(PAIRED))
    def combine(self, target_index, source_index, op):
        targets, sources = self.pick(target_index), self.pick(source_index)
        if targets[1].shape == sources[1].shape and not targets[1].is_set_to(sources[1]):
            self.pairs.append(tuple(map(op, targets, (source.clone() for source in sources))))

    @rule(target_index=index, source_index=index)
    def rebind(self, target_index, source_index):
        for target, source in zip(self.pick(target_index), self.pick(source_index), strict=True):
            target.data = source

    @rule(which=index)
    def write_while_resident(self, which):
        wrapper, tensor = self.pick(which)
        with self.manager.resident(wrapper):
            wrapper.numpy().__imul__(2)
        tensor.mul_(2)

    @rule(which=index)
    def expose(self, which):
        wrapper, tensor = self.pick(which)
        assert wrapper.untyped_storage().nbytes() == tensor.untyped_storage().nbytes()

    @rule(which=index)
    def delete(self, which):
        if len(self.pairs) > 1:
            del self.pairs[which % len(self.pairs)]

    @rule()
    def evict(self):
        evict_all(self.manager)

    @rule()
    def read_everything_as_a_pass(self):
        inside.begin_pass(self.manager)
        for wrapper, tensor in self.pairs:
            assert_same_bits(wrapper, tensor)
            assert wrapper.stride() == tensor.stride()

    @invariant()
    def ledger_is_right(self):
        inside.assert_ledger_matches_blocks(self.manager)
        stats = self.manager.stats()
        assert stats.pinned_bytes == 0 and stats.peak_bytes["cpu"] <= BUDGET

    def teardown(self):
        if hasattr(self, "pairs"):
            assert all(wrapper.tolist() == tensor.tolist() for wrapper, tensor in self.pairs)
            assert self.manager.stats().bytes_written > 0
            self.pairs.clear()
            assert self.manager.ledger.total() == 0


TestPagedBesideOrdinary = PagedBesideOrdinary.TestCase
TestPagedBesideOrdinary.settings = settings(max_examples=60 if THOROUGH else 20, stateful_step_count=50)
