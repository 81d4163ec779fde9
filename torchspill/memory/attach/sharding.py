"""Pages what FSDP2 keeps on a rank: its shards, and the whole gradients of accumulation without sync.

The parameters that FSDP2 gathers belong to the running layer. It frees them by resizing their storage, so
they are never paged.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.parameter import page_gradient_as
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.quant.packed import PackedTensor


class Shard(NamedTuple):
    name: str
    parameter: Tensor
    # The flat alias of its local part that FSDP2 gathers from.
    flat: Tensor


class Sharding:
    """The sharded parameters of one manager's modules."""

    def __init__(self) -> None:
        self._groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

    def find(self, is_managed: Callable[[nn.Module], bool]) -> list[Shard]:
        """Among all that are sharded, since the call to ``fully_shard`` may have been on a wrapper."""
        shards = []
        for record, group in private.fsdp_records():
            module, name = private.fsdp_owner(record)
            if is_managed(module):
                if record not in self._groups:
                    self._groups[record] = weakref.ref(group)
                    private.keep_fsdp_shard_if(record, _needs_no_padding)
                shards.append(Shard(name, *private.fsdp_shard(record)))
        return shards

    def is_gathered(self, parameter: Tensor) -> bool:
        # A sharded one is told apart at once, so that each step does not search for each of them.
        local = private.local_part(parameter)
        if isinstance(local.qdata if isinstance(local, PackedTensor) else local, PagedTensor):
            return False
        return any(parameter is private.fsdp_gathered(record) for record in self._groups)

    def after_forward(self) -> None:
        """FSDP2 makes a gathered parameter at its first forward pass, and keeps the object."""
        for record, group in self._groups.items():
            gathered = private.fsdp_gathered(record)
            if gathered is not None and gathered.requires_grad and not _is_hooked(gathered):
                hook = functools.partial(_page_whole_gradient, group, weakref.ref(record))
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


def _needs_no_padding(shard: Tensor, flat: Tensor) -> bool:
    if isinstance(shard, PackedTensor):  # It is padded as it is gathered, if it knows how far.
        return bool(shard._origin.shard_rows)
    return all(isinstance(t, PagedTensor) for t in (shard, flat)) and storage_of(shard) is storage_of(flat)
