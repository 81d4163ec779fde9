"""Reads a pretrained model's files as paged tensors."""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from torchspill._progress import with_progress
from torchspill.errors import FormatError
from torchspill.memory.attach.weight_files import WeightFiles
from torchspill.memory.paged import rearranging
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.tensor import PagedTensor, wrap
from torchspill.memory.tiers.sources import Converted
from torchspill.quant import QTensor
from torchspill.quant.files.safetensors import METADATA_KEY, assemble, check_header
from torchspill.quant.formats import stored_format
from torchspill.quant.packed import PackedTensor


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it must list files inside the model's folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(
            f"{index} is not an index of shards ({error!r}). Download the model again."
        ) from error
    return names


def check_readable(path: Path) -> None:
    path.stat()  # An OSError if it is missing, and a FormatError if it is damaged.
    _map(path)


def expanded(weight: PackedTensor, dtype: torch.dtype) -> Tensor:
    """Paged, if its blocks are. If those are still only in their file, they are decoded as they are read."""
    qdata = weight.qdata
    if isinstance(weight, QTensor) and isinstance(qdata, PagedTensor) and weight.is_contiguous():
        storage, format = storage_of(qdata), stored_format(weight.ggml_dtype)

        def decode(blocks: Tensor, target: Tensor) -> None:
            target.view(dtype).copy_(QTensor(blocks.clone(), format.name).dequantize(dtype))

        with storage.pager.exclusive():
            if rearranging.is_as_loaded(qdata) and (blocks := rearranging.source_of(qdata, qdata.dtype)):
                source = Converted(blocks, format.nbytes, format.block * dtype.itemsize, decode)
                layout = rearranging.contiguous(dtype, weight.shape)
                return wrap(*rearranging.create(storage.pager, source, layout, storage.label.name))
    return qdata.new_empty(weight.shape, dtype=dtype).copy_(weight)


def read_weights(path: Path, files: WeightFiles) -> dict[str, Tensor]:
    """A file's tensors, paged, in the file's dtypes."""
    is_a_pickle = path.suffix != ".safetensors"
    file = files.open(path, "torch.save would write over it" if is_a_pickle else None)
    mapped, quantized = _map(path)
    # torch.load has turned the bytes of a file from another kind of machine round, in its own pages.
    read = file.copy if is_a_pickle and _is_swapped(path) else file.tensor
    tensors = {
        name: tensor.clone() if isinstance(tensor, PackedTensor) else read(tensor, name)
        for name, tensor in with_progress("loading", mapped.items())
    }
    return tensors if quantized is None else assemble(path, tensors, quantized)


def _is_swapped(pickled: Path) -> bool:
    with zipfile.ZipFile(pickled) as archive:
        orders = [archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")]
    return any(order != sys.byteorder.encode() for order in orders)


def _map(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Tensors that are not yet read, and the description of those that are the parts of quantized ones."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".safetensors":
            check_header(path)
            file = safe_open(path, framework="pt")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get(METADATA_KEY)
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise RuntimeError("it is not a state dict")
        return tensors, None
    except FormatError:
        raise
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise FormatError(
            f"Cannot read the weights in {path}: {error}. "
            "Download the model again, or save it again as safetensors."
        ) from error
