"""Has the readers of weight files give paged tensors, so that any library's loader stays within the budget.

Loaders differ in how they build a model and assign to it, but all begin at safetensors, ``torch.load`` or
GGUF. What they then do to a paged tensor (casts, joins, assignment) moves nothing. Only a file with the
names of a model's or an optimizer's state is taken: data must stay ordinary, for a DataLoader's workers.
"""

import abc
import contextlib
import functools
import gc
import mmap
import os
import re
import sys
import threading
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _libc
from torchspill import _torch as private
from torchspill._imports import replace_everywhere, when_imported
from torchspill._sizes import KIB, MIB, round_up
from torchspill.memory.attach.swapping import can_swap, live_tensors, swap_in
from torchspill.memory.attach.weight_files import WeightFiles
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.tensor import wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

# In a pickle, one of three opcodes follows a name, and a whole model shows by what rebuilds its parameters.
_NAME_IN_A_STATE = re.compile(
    r"(\.weight|\.bias|param_groups)($|[qr\x94])|(layer|block|expert)s?\.\d+\.|_rebuild_parameter"
)
# Less is a step count or a generator's state, which is read by its address.
_SMALLEST_PAGED = 16 * KIB
_SMALLEST_PICKLE = 256 * KIB
_BYTES_COPIED_AT_ONCE = 4 * MIB

# The pager, and its ``in_place``.
_chosen: ContextVar[tuple[Lender | None, bool | None] | None] = ContextVar("chosen", default=None)
_for_the_rest: list[tuple[Callable[[], Lender | None], bool | None]] = []
# A load knows its mapping only as the one that is new.
_one_pickle_at_a_time = threading.RLock()


@contextlib.contextmanager
def reading_into(pager: Lender | None, in_place: bool | None = None) -> Iterator[None]:
    """What this thread opens in the meantime. With None, it gets ordinary tensors."""
    if pager is not None:
        _install()
    token = _chosen.set((pager, in_place))
    try:
        yield
    finally:
        _chosen.reset(token)


def read_the_rest_into(pager: Callable[[], Lender | None], in_place: bool | None) -> None:
    _install()
    _for_the_rest.append((pager, in_place))


def _pager() -> Lender | None:
    pager = _for_the_rest[0][0]() if (chosen := _chosen.get()) is None else chosen[0]
    return pager if pager is not None and pager.in_own_process and not pager.closed else None


def _weight_files(pager: Lender) -> WeightFiles:
    return WeightFiles(pager, (_chosen.get() or _for_the_rest[0])[1])


@functools.cache
def _install() -> None:
    """For good, as a module that is imported meanwhile keeps what it finds. They do nothing unless asked."""

    def around(module: str, name: str, reader: Callable[..., Any]) -> None:
        def replace() -> None:
            if (original := getattr(sys.modules[module], name, None)) is None:
                return

            @functools.wraps(original, updated=())
            def read(*args: Any, **kwargs: Any) -> Any:
                is_asked = _for_the_rest if (chosen := _chosen.get()) is None else chosen[0]
                return reader(original, *args, **kwargs) if is_asked else original(*args, **kwargs)

            replace_everywhere(original, _as_class(read, original) if isinstance(original, type) else read)

        when_imported(module, replace)

    around("torch", "load", _load_pickle)
    around("safetensors", "safe_open", _open_safetensors)
    around("diffusers.models.model_loading_utils", "load_gguf_checkpoint", _load_gguf_for_diffusers)


def _as_class(read: Callable[..., Any], original: type) -> type:
    """For ``isinstance``, and for annotations such as ``safe_open | None``."""
    members = {"__new__": lambda _, *args, **kwargs: read(*args, **kwargs), "__module__": "safetensors"}
    cls = abc.ABCMeta(original.__name__, (), members)
    cls.register(original)
    cls.register(_Safetensors)
    return cls


def _names_a_state(names: Any) -> bool:
    return any(isinstance(name, str) and _NAME_IN_A_STATE.search(name) for name in names)


# --- safetensors ---


def _open_safetensors(
    original: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> Any:
    file = original(filename, framework, device, **kwargs)
    is_ours = (
        framework in ("pt", "torch", "pytorch")
        and str(device) in ("cpu", "None")
        and _names_a_state(file.keys())
    )
    return _Safetensors(file, Path(filename), pager) if is_ours and (pager := _pager()) is not None else file


class _Safetensors:
    def __init__(self, file: Any, path: Path, pager: Lender) -> None:
        self._file, self._path, self._files = file, path, _weight_files(pager)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_Safetensors":
        self._file.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    @functools.cached_property
    def _weights(self) -> Any:
        return self._files.open(self._path)

    def get_tensor(self, name: str) -> Tensor:
        tensor = self._file.get_tensor(name)
        if private.is_ordinary(tensor) and tensor.is_cpu:
            tensor = self._weights.tensor(tensor, name)
            self._files.finish()
        return tensor  # type: ignore[no-any-return]

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._file.get_slice(name), functools.partial(self.get_tensor, name))


class _Slice:
    def __init__(self, plain: Any, read: Callable[[], Tensor]) -> None:
        self.get_shape, self.get_dtype, self._read = plain.get_shape, plain.get_dtype, read

    def __getitem__(self, index: Any) -> Tensor:
        whole = self._read()
        part = whole[index]
        return whole if part.shape == whole.shape else part  # Strides decide a kernel's bits.


# --- torch.load ---


def _load_pickle(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """Its tensors are copied, since ``torch.save`` would write over the file."""
    path = _path_to_map(f)
    if (
        path is None
        or torch.serialization.get_default_mmap_options() != mmap.MAP_PRIVATE
        or not _pickles_a_state(path)
        or (pager := _pager()) is None
    ):
        return original(f, *args, **kwargs)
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
        stacklevel=3,
    )
    torch.set_rng_state(generator)  # Unpickling may have built a module.
    return original(f, *args, **kwargs)


def _inode_as_mapped(path: Path) -> int:
    """On an overlay it may not be the one that ``stat`` gives."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as page:
        with memoryview(page) as view:
            address = _libc.address_of(view)
        return next(each.inode for each in _libc.mappings() if address < each.stop)


def _path_to_map(file: Any) -> Path | None:
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
        if not isinstance(file, str | os.PathLike):  # Lightning passes an open file.
            file = (
                os.readlink(f"/proc/self/fd/{file.fileno()}") if file.tell() == 0 and "b" in file.mode else ""
            )
        if os.path.isfile(file) and os.path.getsize(file) >= _SMALLEST_PICKLE and zipfile.is_zipfile(file):
            with open(file, "rb") as opened:
                return Path(file) if opened.read(2) == b"PK" else None
    return None


def _pickles_a_state(path: Path) -> bool:
    """By its text, since unpickling runs the program's code, which should run once."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith("/data.pkl"):
                del entry.CRC  # torch can be told to write none.
                return _names_a_state([archive.read(entry).decode("latin-1")])
    return False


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


# --- GGUF ---


def _load_gguf_for_diffusers(original: Any, gguf_checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    """Its own reader copies the whole file into arrays."""
    if (pager := _pager()) is None:
        return original(gguf_checkpoint_path, *args, **kwargs)
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter

    stored, floats = gguf.GGUFReader(gguf_checkpoint_path).tensors, ("F32", "F16")
    if not all(t.tensor_type.name in floats or t.tensor_type in SUPPORTED_GGUF_QUANT_TYPES for t in stored):
        return original(gguf_checkpoint_path, *args, **kwargs)  # It names the format.
    files, tensors = _weight_files(pager), {}
    file = files.open(Path(gguf_checkpoint_path))
    for each in stored:
        with warnings.catch_warnings(action="ignore"):  # That the array cannot be written.
            tensor = file.tensor(torch.from_numpy(each.data), each.name)
        is_packed = each.tensor_type.name not in floats
        tensors[each.name] = GGUFParameter(tensor, quant_type=each.tensor_type) if is_packed else tensor
    files.finish()
    return tensors
