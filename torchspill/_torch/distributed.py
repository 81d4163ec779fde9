"""DTensor, FSDP2 and DDP. None of it imports their packages: if they are in use, they are loaded."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Tensor) -> Tensor:
    """The very tensor that a DTensor holds, or any other tensor itself."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined,no-any-return]


def set_local_part(tensor: Tensor, local: Tensor) -> None:
    tensor._local_tensor = local  # type: ignore[attr-defined]


def local_boxes(tensor: Any) -> list[tuple[tuple[int, ...], Tensor]]:
    """The parts of a DTensor that this rank has, with their offsets in the whole."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    return [
        (tuple(box.offsets), tensor.__get_tensor_shard__(MetadataIndex("", box.offsets, index)))
        for index, box in enumerate(tensor.__create_chunk_list__())
    ]


def checkpoint_location(file: str, offset: int, length: int) -> object:
    """How torch.distributed.checkpoint's metadata says where an item is."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def wait_for_functional_collective(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def fsdp_records() -> Iterator[tuple[Any, Any]]:
    """FSDP2's record of each parameter that it has sharded in this process, with the record's group."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    for state in dict.fromkeys(reference() for reference in list(registry.values())):
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        yield from ((record, group) for group in filter(None, groups) for record in group.fsdp_params)


def fsdp_owner(record: Any) -> tuple[torch.nn.Module, str]:
    """The module that has the parameter, and the parameter's fullest known name."""
    return record._module_info.module, record._param_fqn or record._module_info.param_name


def fsdp_reduces_gradients(group: Any) -> bool:
    return group.reduce_grads  # type: ignore[no-any-return]


def fsdp_shard(record: Any) -> tuple[Tensor, Tensor]:
    """The sharded parameter, and the flat, padded alias of its local part."""
    return record.sharded_param, record._sharded_param_data


def fsdp_gathered(record: Any) -> Tensor | None:
    return getattr(record, "_unsharded_param", None)


def keep_gathered_after_forward(parameter: Tensor) -> None:
    """If FSDP2 has gathered it, then from now on it does what ``reshard_after_forward=False`` does."""
    for record, group in fsdp_records():
        if fsdp_gathered(record) is parameter:
            group.post_forward_mesh_info = None


def fsdp_can_gather_other_bytes() -> bool:
    """Of the record that is calling. In two cases FSDP2 takes what it gathers for the parameter's values."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    record = next((owner for owner in owners if type(owner).__name__ == "FSDPParam"), None)
    return record is None or (
        record.fsdp_placement.dim == 0 and record.post_forward_mesh_info in (None, record.mesh_info)
    )


def keep_fsdp_shard_if(record: Any, is_intact: Callable[[Tensor, Tensor], bool]) -> None:
    """FSDP2 copies a shard unless its address shows that it is still padded, and then aliases go stale."""

    def reset_unless_intact() -> None:
        parameter = getattr(record._module_info.module, record._module_info.param_name)
        if parameter is record.sharded_param and is_intact(
            parameter._local_tensor, record._sharded_param_data
        ):
            record._sharding_spec = parameter._spec
        else:
            type(record).reset_sharded_param(record)

    record.reset_sharded_param = reset_unless_intact


def ddp_is_unused(ddp: Any) -> bool:
    """Whether its reducer holds nothing that a new one would lack: no order of buckets, group or hook."""
    logged = ddp._get_ddp_logging_data()
    special = logged.get("comm_hook") or ddp.mixed_precision is not None or ddp._use_python_reducer
    special = (
        special or ddp._delay_all_reduce_params or ddp.process_group is not torch.distributed.group.WORLD
    )
    return not (ddp._lazy_init_ran or special)


@contextlib.contextmanager
def ddp_without_reducer(ddp: Any) -> Iterator[None]:
    """A reducer holds the parameters' contents from when it was made, so it is made again afterwards."""
    state = ddp.__getstate__()
    ddp.reducer = ddp.logger = None
    try:
        yield
    finally:
        ddp.__setstate__(state)
