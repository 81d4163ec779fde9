"""Runs a step on fake tensors, and counts its work and its memory as a manager would hold it."""

import math
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.hf.estimate.outline import Outline, Recipe, Stored
from torchspill.memory.paged.op_facts import tensors_in
from torchspill.memory.stateful.layout import Layout
from torchspill.nn.head import ELEMENTS_OF_A_CHUNK

_MOST_SECONDS = 120
# A product with this many rows is as fast as any. One that is this thin is bound by memory.
MANY_ROWS, _THIN = 512, 64
_CHUNKS_ALIVE = 5


@dataclass
class Work:
    """Of the forward or the backward pass."""

    #: By the weight's format, and the rows that it multiplies at once.
    flops: Counter[tuple[str | None, int]] = field(default_factory=Counter)
    #: What the other ops read and write.
    nbytes: int = 0
    ops: int = 0


@dataclass
class Trace:
    forward: Work = field(default_factory=Work)
    backward: Work = field(default_factory=Work)
    saved: int = 0
    #: The most that is alive at once, and neither paged nor saved.
    running_layer: int = 0
    #: How much of a weight a pass reads, by its id, where that is not all.
    share_read: dict[int, float] = field(default_factory=dict)


class _AtTheHead(Exception):
    pass


def trace(outline: Outline, recipe: Recipe, shape: tuple[int, int], largest_dense_gradient: int) -> Trace:
    """It leaves the model with fake weights."""
    with private.fake_tensor_mode():
        tracer, tokens = (
            _Tracer(_make_fake(outline), largest_dense_gradient),
            torch.zeros(shape, dtype=torch.int64),
        )
        is_for_sequences = type(outline.base).__name__.endswith("ForSequenceClassification")
        if recipe.chunked_loss:  # It depends on values, so it is worked out.
            (head := outline.base.get_output_embeddings()).register_forward_pre_hook(_stop)
        hooks = torch.autograd.graph.saved_tensors_hooks(tracer.pack, _unpack)
        with private.around_each_op(tracer.run), hooks:
            try:
                labels = tokens[:, 0] if is_for_sequences else tokens
                loss = outline.model(input_ids=tokens, labels=labels, use_cache=False).loss
            except _AtTheHead as stopped:
                loss = tracer.chunked_loss(stopped.args[0], head.weight)
            tracer.work = tracer.trace.backward
            loss.backward()
    return tracer.trace


def _stop(head: nn.Module, args: tuple[Tensor, ...]) -> None:
    raise _AtTheHead(args[0])


def _make_fake(outline: Outline) -> dict[torch.UntypedStorage, tuple[int, Stored]]:
    """The weights' storages, each with its outline's id and how it is stored."""
    fakes = {
        id(p): nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad)
        for p in outline.model.parameters()
    }
    for module in outline.model.modules():
        for holder in private.tensor_holders(module):
            for name, old in holder.items():
                if old is not None:
                    holder[name] = (
                        fakes[id(old)] if id(old) in fakes else torch.empty(old.shape, dtype=old.dtype)
                    )
    for fake in fakes.values():
        if fake.requires_grad:
            fake.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    return {fake.untyped_storage(): (key, outline.stored[key]) for key, fake in fakes.items()}


class _Tracer:
    """A saved tensor goes at once, and comes back as a copy."""

    def __init__(self, weights: dict[torch.UntypedStorage, tuple[int, Stored]], largest_dense_gradient: int):
        self.trace = Trace()
        self.work = self.trace.forward
        self._weights, self._largest_dense_gradient = weights, largest_dense_gradient
        self._alive, self._deadline = 0, time.monotonic() + _MOST_SECONDS
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(weights)
        self._saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError("It has too many ops")
        name = op.overloadpacket.__name__
        # Without values, torch multiplies a mixture's experts only in bfloat16.
        result = _grouped_result(*args[:3]) if name == "_grouped_mm" else op(*args, **kwargs)
        results = tensors_in(result)
        if results and not op.is_view and name != "_unsafe_view":
            self._count_work(name, tensors_in([*args, *kwargs.values()]), results)
        for storage in (tensor.untyped_storage() for tensor in results):
            is_paged = name == "embedding_dense_backward" and storage.nbytes() > self._largest_dense_gradient
            if storage not in self._counted and not is_paged:
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
            self._counted.add(storage)
        self.trace.running_layer = max(self.trace.running_layer, self._alive)
        return result

    def _free(self, nbytes: int) -> None:
        self._alive -= nbytes

    def _count_work(self, name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        work, written = self.work, sum(result.nbytes for result in results)
        work.ops += 1
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self._count_product(operands[-2], operands[-1])
        elif "grouped_mm" in name:
            self._count_product(operands[0], operands[1], groups=len(operands[-1]))
        elif "scaled_dot_product" in name:
            query, key = operands[name.endswith("backward") :][:2]
            # Half of the scores are masked. The backward pass has five products where the forward has two.
            work.flops[None, MANY_ROWS] += (
                query.numel() * key.shape[-2] * (5 if name.endswith("backward") else 2)
            )
        elif name == "embedding" and (weight := self._weights.get(operands[0].untyped_storage())):
            self.trace.share_read.setdefault(weight[0], min(operands[1].numel() / len(operands[0]), 1))
        elif not name.startswith(("empty", "new_empty")):
            work.nbytes += written + sum(
                min(operand.nbytes, operand.untyped_storage().nbytes()) for operand in operands
            )

    def _count_product(self, left: Tensor, right: Tensor, groups: int = 1) -> None:
        format, rows = None, max(left.shape[-2] // groups, 1)
        if (weight := self._weights.get(right.untyped_storage())) is not None:
            format = weight[1].format
            # As if each row chose its expert at random.
            self.trace.share_read[weight[0]] = 1 - (1 - 1 / groups) ** left.shape[-2]
        self.work.flops[format, MANY_ROWS if weight is None else min(rows, MANY_ROWS)] += (
            2 * left.numel() * right.shape[-1]
        )
        if min(*left.shape[-2:], right.shape[-1]) <= _THIN and format is None:
            self.work.nbytes += (
                left.nbytes + right.nbytes + math.prod(left.shape[:-1]) * right.shape[-1] * left.itemsize
            )

    def chunked_loss(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Counts it, and gives a loss that leads the backward pass on from the head."""
        key, stored = self._weights[weight.untyped_storage()]
        tokens = hidden.numel() // hidden.shape[-1]
        for work, products, passes in (
            (self.trace.forward, 1, 4),
            (self.trace.backward, 2 + weight.requires_grad, 6),
        ):
            work.flops[stored.format, min(tokens, MANY_ROWS)] += products * 2 * tokens * weight.numel()
            work.nbytes += passes * 4 * tokens * len(weight)
        chunk = 4 * min(ELEMENTS_OF_A_CHUNK, tokens * len(weight))
        self.trace.running_layer = max(
            self.trace.running_layer, self._alive + _CHUNKS_ALIVE * chunk + 3 * hidden.nbytes
        )
        self.trace.share_read[key] = 1
        return hidden.square().sum().requires_grad_()  # Only the head may be trained.

    def pack(self, tensor: Tensor) -> Tensor | Layout:
        storage = tensor.untyped_storage()
        if storage in self._weights:
            return tensor.detach()
        if storage not in self._saved:
            self._saved.add(storage)
            self.trace.saved += storage.nbytes()
        return Layout.of(tensor)


def _unpack(saved: Tensor | Layout) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return torch.empty_strided(saved.shape, saved.stride, dtype=saved.dtype)


def _grouped_result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = (len(ends),) if left.dim() == right.dim() == 2 else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))
