"""Has ``torch.load`` give paged tensors. They are copies, since ``torch.save`` would write over the file."""

import contextlib
import gc
import mmap
import os
import threading
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _libc
from torchspill import _torch as private
from torchspill._sizes import KIB, MIB, round_up
from torchspill.memory.attach.swapping import can_swap, live_tensors, swap_in
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.tensor import wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

# Less is a step count or a generator's state, which is read by its address.
_SMALLEST_PAGED = 16 * KIB
_SMALLEST_PICKLE = 256 * KIB
_BYTES_COPIED_AT_ONCE = 4 * MIB
# A load knows its mapping only as the one that is new.
_one_pickle_at_a_time = threading.RLock()


def load_paged(original: Any, path: Path, pager: Lender, f: Any, args: Any, kwargs: Any) -> Any:
    """``original`` is ``torch.load``, and ``f`` is what it was given for ``path``."""
    generator = torch.get_rng_state()

    def mappings() -> set[_libc.Mapping]:
        return {each for each in _libc.mappings() if each.inode == inode}

    with _one_pickle_at_a_time, contextlib.suppress(OSError):  # Some file systems cannot map.
        inode = _inode_as_mapped(path)
        before = mappings()
        loaded = original(path, *args, **kwargs | {"mmap": True})
        for mapping in (found := mappings() - before):
            _copy_out_of(mapping, pager, path.name)
        gc.collect()  # torch.load leaves its storages in a cycle.
        if found.isdisjoint(mappings()):  # Otherwise something would still follow the file.
            return loaded
        del loaded
    warnings.warn(
        f"{path} is read into memory whole, outside the budget: it holds a sparse tensor or a bare storage, "
        "or cannot be mapped. Save those apart from the weights.",
        stacklevel=4,
    )
    torch.set_rng_state(generator)  # Unpickling may have built a module.
    return original(f, *args, **kwargs)


def _inode_as_mapped(path: Path) -> int:
    """On an overlay it may not be the one that ``stat`` gives."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as page:
        with memoryview(page) as view:
            address = _libc.address_of(view)
        return next(each.inode for each in _libc.mappings() if address < each.stop)


def path_to_map(file: Any) -> Path | None:
    if torch.serialization.get_default_mmap_options() != mmap.MAP_PRIVATE:
        return None
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
        if not isinstance(file, str | os.PathLike):  # Lightning passes an open file.
            file = (
                os.readlink(f"/proc/self/fd/{file.fileno()}") if file.tell() == 0 and "b" in file.mode else ""
            )
        if os.path.isfile(file) and os.path.getsize(file) >= _SMALLEST_PICKLE and zipfile.is_zipfile(file):
            with open(file, "rb") as opened:
                return Path(file) if opened.read(2) == b"PK" else None
    return None


def text_of(path: Path) -> str:
    """Names can be looked for in this. Unpickling runs the program's code, which should run once."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith("/data.pkl"):
                del entry.CRC  # torch can be told to write none.
                return archive.read(entry).decode("latin-1")
    return ""


def _copy_out_of(mapping: _libc.Mapping, pager: Lender, name: str) -> None:
    """Each tensor stays the same object, and those that shared a storage still do."""
    by_address = defaultdict(list)
    for tensor in live_tensors(Tensor):
        with contextlib.suppress(RuntimeError):  # Some storages have no address.
            address = private.own_storage(tensor).data_ptr() if private.is_ordinary(tensor) else 0
            if mapping.start <= address < mapping.stop:
                by_address[address].append(tensor)
    for address, tensors in sorted(by_address.items()):
        mapped = private.own_storage(tensors[0])
        if mapped.nbytes() >= _SMALLEST_PAGED and all(map(can_swap, tensors)):
            storage = _paged_copy(address, mapped.nbytes(), pager, name)
            for tensor in tensors:
                swap_in(tensor, storage)
        else:
            copy = mapped.clone()  # type: ignore[no-untyped-call]
            for tensor in tensors:
                private.set_data(tensor, Layout.of(tensor).over(copy))
            _drop_pages(address, copy.nbytes())


def _paged_copy(address: int, nbytes: int, pager: Lender, name: str) -> PagedStorage:
    layout = Layout(torch.uint8, (nbytes,), (1,), 0)
    with pager.exclusive():
        pager.prepare()
        storage = pager.create(nbytes, Label(Kind.TEMPORARY, name))
    source, step = (
        layout.over(private.storage_at(address, nbytes)),
        max(pager.block_bytes, _BYTES_COPIED_AT_ONCE),
    )
    for target, part in zip(wrap(storage, layout).split(step), source.split(step), strict=True):
        target.copy_(part)
        _drop_pages(address, part.data_ptr() + len(part) - address)
    return storage


def _drop_pages(address: int, nbytes: int) -> None:
    """Of a part of a mapping that has been copied."""
    start, stop = round_up(address, _libc.PAGE), (address + nbytes) & -_libc.PAGE
    if start < stop:
        _libc.advise(start, stop - start, mmap.MADV_DONTNEED)
