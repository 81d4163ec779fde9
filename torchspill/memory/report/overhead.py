"""Says what the memory beyond the budget was made of, and what would shrink each part."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.pager.peaks import Peaks

# A backward pass that the manager has no part in can take some times what its forward pass was seen to.
_LEAST_SHARE_SEEN = 0.2
_FEWER_TOKENS = "use a smaller batch or shorter sequences: a running layer's tensors grow with them"


class Cause(NamedTuple):
    nbytes: int
    what: str
    remedy: str | None = None


class Models(NamedTuple):
    """What a manager knows of them."""

    is_managed: Callable[[nn.Module], bool]
    # By module: what a peak there is made of.
    places: dict[int, Cause]
    # The name and the bytes of each parameter that cannot be paged, and why.
    unpaged: list[tuple[str, int, str]]
    # Under ``torchspill run``, where advice to give a model to the manager is of no use.
    are_all_taken: bool

    def unless_all_are_taken(self, remedy: str) -> str | None:
        return None if self.are_all_taken else remedy


def name_the_peaks(pager: Lender, roots: Iterable[nn.Module], places: dict[int, Cause]) -> None:
    """While the models live: a report may be asked for after them."""
    for peaks in (pager.allocator.peaks, *([] if pager.gpu is None else [pager.gpu.room.peaks])):
        if (key := peaks.highest_module) is not None and key not in places:
            found = (
                (name, root) for root in list(roots) for name, each in root.named_modules() if id(each) == key
            )
            places[key] = next(
                (_in_module(0, *each) for each in found), Cause(0, "the running layer", _FEWER_TOKENS)
            )


def causes_of(
    overhead: int, at_rest: int, device: torch.device, pager: Lender, models: Models
) -> list[Cause]:
    """They add up to ``overhead``. ``at_rest`` is what is not managed now."""
    causes, left = [], min(at_rest, overhead)
    for cause in _held_now(device, pager, models):
        causes.append(
            cause._replace(nbytes=min(cause.nbytes, left))
        )  # Some of it may never have been touched.
        left -= causes[-1].nbytes
    causes.append(
        Cause(left, "imports and the program's other objects" if device == private.CPU else "the rest")
    )
    if overhead > at_rest:
        peaks = pager.allocator.peaks if device == private.CPU or pager.gpu is None else pager.gpu.room.peaks
        causes.append(_passing(overhead - at_rest, at_rest, peaks, models))
    return sorted(causes, key=lambda cause: -cause.nbytes)


def _held_now(device: torch.device, pager: Lender, models: Models) -> Iterator[Cause]:
    # By type, as isinstance would wake lazy proxies.
    objects = [each for each in gc.get_objects() if issubclass(type(each), Tensor | nn.Module)]
    tensors = [each for each in objects if isinstance(each, Tensor)]
    pagers = {pager, *(storage_of(each).pager for each in tensors if isinstance(each, PagedTensor))}
    sizes = _unmanaged_storages(tensors, device)
    for in_place in (each.in_place[device] for each in pagers if device in each.in_place):
        for key in in_place.counted_ids():
            sizes.pop(key, None)
    modules = [each for each in objects if isinstance(each, nn.Module) and hasattr(each, "_modules")]
    inner = {id(child) for module in modules for child in module.children()}
    for root in (module for module in modules if id(module) not in inner):
        parts = [part for part in root.modules() if not models.is_managed(part)]
        held = (t for part in parts for table in private.tensor_holders(part) for t in table.values())
        keys = _unmanaged_storages((tensor for tensor in held if tensor is not None), device)
        if nbytes := sum(sizes.pop(key, 0) for key in keys):
            name = type(root).__name__
            yield Cause(
                nbytes,
                f"a second model ({name})",
                models.unless_all_are_taken(f"give the other {name} to manager.manage()"),
            )
    if others := sum(each.ram.host.used_bytes for each in pagers - {pager} if device == private.CPU):
        yield Cause(
            others,
            "another manager's models",
            models.unless_all_are_taken("put every model under one manager.manage()"),
        )
    remedy = "delete the large tensors that you keep, or make them buffers of the model, which are paged"
    yield Cause(sum(sizes.values()), "tensors that are not paged", remedy)


def _unmanaged_storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """Their sizes, by id."""
    sizes = {}
    for tensor in tensors:
        if isinstance(tensor, PagedTensor):
            storage = storage_of(tensor)
            if storage.is_shared() and storage.ordinary is not None and storage.device == device:
                sizes[private.storage_id(storage.ordinary)] = storage.nbytes
        elif not nn.parameter.is_lazy(tensor) and private.is_ordinary(tensor) and tensor.device == device:
            real = private.own_storage(tensor)
            if not hasattr(real, "paged"):
                sizes[private.storage_id(real)] = real.nbytes()
    return sizes


def _passing(nbytes: int, at_rest: int, peaks: Peaks, models: Models) -> Cause:
    """What came and went."""
    if peaks.total - peaks.total_at_first < _LEAST_SHARE_SEEN * nbytes:
        remedy = "build the model inside `with manager.init():`, or load it by torchspill.hf.from_pretrained"
        return Cause(nbytes, "the model, as it was built or loaded", models.unless_all_are_taken(remedy))
    if (
        peaks.highest_module in models.places
        and peaks.unmanaged_there - at_rest >= _LEAST_SHARE_SEEN * nbytes
    ):
        return models.places[peaks.highest_module]._replace(nbytes=nbytes)
    return Cause(nbytes, "what ran outside the model, such as loading, saving or the loop's own code")


def _in_module(nbytes: int, name: str, root: nn.Module) -> Cause:
    steps = name.split(".") if name else []
    by_name = dict(root.named_modules())
    path = [by_name.get(".".join(steps[:depth]), root) for depth in range(len(steps) + 1)]
    if any(map(_holds_its_scores, path[1:] or path)):
        remedy = 'use scaled_dot_product_attention (attn_implementation="sdpa"): it holds no matrix of scores'
        return Cause(nbytes, "attention", remedy)
    owner = next((each for each in path if hasattr(type(each), "get_output_embeddings")), None)
    head = _last_linear(root)
    if owner is not None:
        with contextlib.suppress(
            AttributeError, NotImplementedError
        ):  # Not every model of transformers has one.
            head = owner.get_output_embeddings()  # type: ignore[operator]
    is_at_the_end = any(each is head for each in path) or (head is not None and _is_a_loss(path[-1]))
    if is_at_the_end and not hasattr(owner, "_torchspill_wrapped_by"):
        call = (
            "nn.chunked_cross_entropy in place of the head" if owner is None else "hf.use_chunked_loss(model)"
        )
        return Cause(
            nbytes, "the logits and their loss", f"call torchspill.{call}: it never holds them whole"
        )
    return Cause(
        nbytes, f"the running layer, in or just before {name or type(root).__name__!r}", _FEWER_TOKENS
    )


def _holds_its_scores(module: nn.Module) -> bool:
    is_eager = getattr(getattr(module, "config", None), "_attn_implementation", "eager") == "eager"
    return is_eager and type(module).__name__.lower().endswith(("attention", "attn"))


def _is_a_loss(module: nn.Module) -> bool:
    return isinstance(module, nn.CrossEntropyLoss | nn.LogSoftmax | nn.NLLLoss)


def _last_linear(root: nn.Module) -> nn.Module | None:
    """If it widens, as a head for a vocabulary does."""
    last = next((each for each in reversed(list(root.modules())) if isinstance(each, nn.Linear)), None)
    return last if last is not None and last.out_features > 4 * last.in_features else None
