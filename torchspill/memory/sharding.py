"""Pages what FSDP2 keeps on a rank: its shards, and the whole gradients of accumulation without sync.

The parameters that FSDP2 gathers belong to the running layer. It frees them by resizing their storage, so
they are never paged.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torchspill import _torch_private as private
from torchspill.memory.stateful.paged import PagedTensor
from torchspill.memory.stateful.parameter import page_gradient_as
from torchspill.memory.stateful.storage import Kind, Label, storage_of


class Sharding:
    """The sharded parameters that one manager has seen."""

    def __init__(self) -> None:
        self._records: weakref.WeakSet[Any] = weakref.WeakSet()
        # Of the modules that fully_shard was called on, by id.
        self._groups: dict[int, list[weakref.ref[Any]]] = {}

    def find(self, modules: Iterable[nn.Module]) -> list[tuple[Tensor, Tensor]]:
        """Each sharded parameter, with the flat alias of its shard that FSDP2 gathers from."""
        found, self._groups = [], {}
        for module in modules:
            for group in private.fsdp_groups(module):
                self._groups.setdefault(id(module), []).append(weakref.ref(group))
                for record in private.fsdp_records(group):
                    if record not in self._records:
                        self._records.add(record)
                        private.keep_fsdp_shard_if(record, _share_paged_storage)
                    found.append(private.fsdp_shard(record))
        return found

    def is_gathered(self, parameter: Tensor) -> bool:
        # A sharded one is told apart at once, so that each step does not search for each of them.
        if isinstance(private.local_part(parameter), PagedTensor):
            return False
        return any(parameter is private.fsdp_gathered(record) for record in self._records)

    def after_forward(self, module: nn.Module) -> None:
        """FSDP2 makes a gathered parameter at its first forward pass, and keeps the object."""
        for reference in self._groups.get(id(module), ()):
            group = reference()
            for record in () if group is None else private.fsdp_records(group):
                gathered = private.fsdp_gathered(record)
                if gathered is not None and gathered.requires_grad and not _is_hooked(gathered):
                    hook = functools.partial(_page_whole_gradient, reference, weakref.ref(record))
                    gathered.register_post_accumulate_grad_hook(hook)


def _is_hooked(gathered: Tensor) -> bool:
    return any(
        getattr(h, "func", None) is _page_whole_gradient for h in private.post_accumulate_hooks(gathered)
    )


@private.never_compiled
def _page_whole_gradient(group: weakref.ref[Any], record: weakref.ref[Any], gathered: Tensor) -> None:
    """One that is about to be reduced is not worth paging."""
    if group() is None or private.fsdp_reduces_gradients(group()):
        return
    shard = private.local_part(private.fsdp_shard(record())[0])
    if isinstance(shard, PagedTensor):
        owner = storage_of(shard)
        label = Label(Kind.GRADIENT, owner.label.name, ("whole gradient", owner.label.role))
        page_gradient_as(gathered, owner.pager, label)


def _share_paged_storage(shard: Tensor, flat: Tensor) -> bool:
    return all(isinstance(t, PagedTensor) for t in (shard, flat)) and storage_of(shard) is storage_of(flat)
