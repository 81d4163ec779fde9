"""Runs a call on ordinary operands and on paged, evicted ones, and says how the two differ."""

import itertools
import warnings
from collections import Counter
from enum import Enum

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchspill

from support import THOROUGH, evict_all, is_paged
from support.inside import make_disk_instant


class Verdict(Enum):
    EQUAL = "are equal"
    BOTH_RAISE = "raise in plain PyTorch too"
    LAST_BITS = "differ in the last bits"
    REFUSED = "are refused by name"
    WRONG = "are wrong"
    OBSCURE = "give an obscure error"


class Plain:
    def manage(self, module):
        pass

    def take(self, tensors):
        pass

    def evict(self):
        pass


class Paged:
    """Pages tensors by making them parameters of a managed module. Without ``evicts``, they stay in place."""

    def __init__(self, budget="1GiB", evicts=True):
        self.holder, self.evicts = nn.Module(), evicts
        # A disk's latency and its threads would take most of the time, and other tests have those.
        with warnings.catch_warnings(action="ignore"):
            self.manager = torchspill.manage(self.holder, budget, tune_allocator=False, spill_dir="/dev/shm")
        make_disk_instant(self.manager)

    def manage(self, module):
        self.manager.manage(module)
        self.evict()

    def take(self, tensors):
        for tensor in tensors:
            self.holder.operand = tensor
            del self.holder.operand
        self.evict()
        if not all(is_paged(tensor) for tensor in tensors if tensor.numel()):
            pytest.fail("An operand was not paged.")  # Not an Exception, so it is no verdict.

    def evict(self):
        if self.evicts:
            evict_all(self.manager)


def is_dense(value):
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def copies(tree, requires_grad):
    """Of the dense tensors in ``tree``, as parameters with the same layouts, and as aliased as they were."""
    storages, made = {}, {}

    def copy(tensor):
        if not is_dense(tensor):
            return tensor.detach().clone().requires_grad_(requires_grad and tensor.requires_grad)
        if id(tensor) not in made:
            source = tensor.untyped_storage()
            if id(source) not in storages:
                storages[id(source)] = source, source.clone()
            layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
            values = torch.empty(0, dtype=tensor.dtype).set_(storages[id(source)][1], *layout)
            torch._C._set_conj(values, tensor.is_conj())
            torch._C._set_neg(values, tensor.is_neg())
            made[id(tensor)] = nn.Parameter(values, requires_grad and tensor.requires_grad)
        return made[id(tensor)]

    return tree_map_only(Tensor, copy, tree)


def dense_tensors(tree):
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if is_dense(leaf)}.values())


def gradients(outputs, inputs):
    """For cotangents that are not all alike, as ones would hide an error in a sum."""
    outputs = [t for t in tree_leaves(outputs) if is_dense(t) and t.requires_grad]
    inputs = [t for t in inputs if t.requires_grad]
    if not (outputs and inputs):
        return []
    generator = torch.Generator().manual_seed(0)
    kinds = [torch.complex128 if t.is_complex() else torch.float64 for t in outputs]
    cotangents = [
        torch.randn(t.shape, dtype=kind, generator=generator).to(t.dtype)
        for t, kind in zip(outputs, kinds, strict=True)
    ]
    return list(torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True))


def outcome(program, side):
    """What ``program(side)`` returns, as ordinary tensors and their strides, or the error that it raises."""
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            results = tree_leaves(program(side))
    except Exception as error:
        return error.with_traceback(None)
    side.evict()
    return [_values(result) if isinstance(result, Tensor) else (result, None) for result in results]


def _values(tensor):
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_nested:
            return torch.nested.to_padded_tensor(tensor, 0), None
        if not is_dense(tensor):
            return _values(tensor.to_dense())[0], tensor.layout
        if tensor.is_meta:
            return tuple(tensor.shape), tensor.stride()
        strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor), tensor.numel() and strides


class Judge:
    def __init__(self, sides):
        self.sides = sides
        self.tally = Counter()
        self.faults = []

    def some(self, samples, most):
        """All of them, or ``most`` that are evenly spaced and end with the last."""
        samples = list(samples)
        kept = samples if THOROUGH else samples[:: -max(-(-len(samples) // most), 1)]
        self.tally["samples (of several cases each) were left out"] += len(samples) - len(kept)
        return kept

    def compare(self, where, program, values_are_defined=True, both_sides=True):
        expected = outcome(program, Plain())
        for side in self.sides if both_sides else self.sides[:1]:
            verdict, reason = verdict_on(outcome(program, side), expected, values_are_defined)
            self.tally[verdict.value] += 1
            if verdict not in (Verdict.EQUAL, Verdict.BOTH_RAISE):
                self.faults.append(f"{where}, {side.evicts=}: {verdict.name}: {reason[:400]}")

    def conclude(self):
        assert not self.faults, "\n".join(self.faults[:10])
        assert self.tally[Verdict.EQUAL.value], "No case ran on either side."


def verdict_on(actual, expected, values_are_defined):
    """A verdict, and what led to it."""
    if isinstance(expected, Exception):
        if isinstance(actual, Exception):
            return Verdict.BOTH_RAISE, ""
        return Verdict.WRONG, f"no error, where plain PyTorch raises {expected!r}"
    if isinstance(actual, Exception):
        return Verdict.REFUSED if isinstance(actual, torchspill.TorchspillError) else Verdict.OBSCURE, repr(
            actual
        )
    verdict = Verdict.EQUAL, ""
    for index, (ours, theirs) in enumerate(
        itertools.zip_longest(actual, expected, fillvalue=((), "missing"))
    ):
        found = _compare(ours, theirs, values_are_defined)
        if found is not Verdict.EQUAL:
            verdict = found, f"result {index} is {ours}, not {theirs}"
        if found is Verdict.WRONG:
            break
    return verdict


def _compare(ours, theirs, values_are_defined):
    (actual, layout), (expected, expected_layout) = ours, theirs
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return Verdict.EQUAL if repr(actual) == repr(expected) else Verdict.WRONG
    if (actual.dtype, actual.shape, layout) != (expected.dtype, expected.shape, expected_layout):
        return Verdict.WRONG
    bits = [tensor.reshape(-1).view(torch.uint8) for tensor in (actual, expected)]
    if not values_are_defined or torch.equal(*bits):
        return Verdict.EQUAL
    if not (expected.is_floating_point() or expected.is_complex()):
        return Verdict.WRONG
    tolerance = 100 * torch.finfo(expected.dtype).eps
    actual, expected = actual.to(torch.complex128), expected.to(torch.complex128)
    scale = expected.abs().nan_to_num(0, 0, 0).max().item()
    close = torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    return Verdict.LAST_BITS if close else Verdict.WRONG
