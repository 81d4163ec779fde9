"""Rectangular parts of a tensor: what a rank holds, and what a chunk of a checkpoint holds."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.stateful.layout import Layout
from torchspill.quant.packed import PackedTensor

# For each dimension of a DTensor's mesh, the dimension that it shards, or None. None for any other tensor.
Placements: TypeAlias = list[int | None] | None


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, self._stops(), other._stops())
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Its index in a tensor that holds ``outer``."""
        bounds = zip(self.offsets, self._stops(), outer.offsets, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in bounds)

    def cut(self, most: int, dim: int = 0) -> Iterator["Box"]:
        """Boxes of at most ``most`` elements, each of which is contiguous where this one is."""
        if self.volume <= most:
            yield self
            return
        step = max(most // math.prod(self.sizes[dim + 1 :]), 1)
        for start in range(0, self.sizes[dim], step):
            offsets = (*self.offsets[:dim], self.offsets[dim] + start, *self.offsets[dim + 1 :])
            sizes = (*self.sizes[:dim], min(step, self.sizes[dim] - start), *self.sizes[dim + 1 :])
            yield from Box(offsets, sizes).cut(most, dim + 1)

    def _stops(self) -> list[int]:
        return [offset + size for offset, size in zip(self.offsets, self.sizes, strict=True)]


def held_parts(tensor: Tensor) -> dict[Box, Tensor]:
    """What this rank holds of a tensor."""
    tensor = tensor.detach()
    parts = private.local_boxes(tensor) if private.is_distributed(tensor) else [((0,) * tensor.dim(), tensor)]
    return {Box(offsets, tuple(part.shape)): part for offsets, part in parts}


def placements_of(tensor: Tensor) -> Placements:
    if not private.is_distributed(tensor):
        return None
    return [getattr(placement, "dim", None) for placement in tensor.placements]  # type: ignore[attr-defined]


def placed(whole: Tensor, like: Any, placements: Placements) -> Tensor:
    """A DTensor on the mesh of ``like``. It is replicated if the placements are for another mesh."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = like.device_mesh
    tensor = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if placements is None or len(placements) != mesh.ndim:
        return tensor
    return tensor.redistribute(placements=[Replicate() if dim is None else Shard(dim) for dim in placements])


def stored_parts(tensor: Any) -> list[Tensor]:
    """The tensors that hold a packed one's bytes. If it is sharded so are they, and they are aliases."""
    packed = private.local_part(tensor)
    assert isinstance(packed, PackedTensor)
    if packed is tensor:
        return packed.parts()
    from torch.distributed.tensor import DTensor, Shard

    whole = packed._outline()._blank(len(tensor))
    return [
        DTensor.from_local(
            part,
            tensor.device_mesh,
            [Shard(dim % part.dim()) if each.is_shard() else each for each in tensor.placements],
            shape=like.shape,
            stride=like.stride(),
        )
        for part, like, dim in zip(packed.parts(), whole.parts(), packed._ROW_DIMS, strict=True)
    ]


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, while they live."""
    local = private.local_part(tensor)
    return private.storage_id(private.own_storage(local)), Layout.of(local)
