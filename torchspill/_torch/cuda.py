"""CUDA's state, without the Python that ``torch.cuda`` puts around it. A CPU build lacks these names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchspill._torch.base import C


def current_stream_fields(index: int) -> tuple[int, int, int]:
    """The stream's id, its device's index and that device's type."""
    return C._cuda_getCurrentStream(index)  # type: ignore[no-any-return]


def is_capturing() -> bool:
    return C._cuda_isCurrentStreamCapturing()  # type: ignore[no-any-return]


def before_out_of_memory_errors(callback: Callable[[int], object]) -> None:
    """For good. It is told the size of the request. The error is raised whatever it frees."""
    C._cuda_attach_out_of_memory_observer(lambda device, nbytes, allowed, free: callback(nbytes))


def forbid_any_pointer(storage: UntypedStorage, message: str) -> None:
    """A const one too, and so ``set_``. For good."""
    C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def cuda_tensor_over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """With this offset, shape and stride. It calls no op, and does not ask for the storage's address."""
    offset, size, stride = layout
    metadata = {"dtype": dtype, "storage_offset": offset, "size": size, "stride": stride}
    return C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)  # type: ignore[no-any-return]
