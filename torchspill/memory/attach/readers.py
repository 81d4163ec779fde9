"""Has the readers of weight files give paged tensors, so that any library's loader stays within the budget.

Loaders differ in how they build a model and assign to it, but all begin at safetensors, ``torch.load`` or
GGUF. What they then do to a paged tensor (casts, joins, assignment) moves nothing. Only a file with the
names of a model's or an optimizer's state is taken: data must stay ordinary, for a DataLoader's workers.
"""

import abc
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill._imports import replace_everywhere, when_imported
from torchspill.memory.attach import pickles
from torchspill.memory.attach.weight_files import WeightFiles
from torchspill.memory.paged.lender import Lender

# In a pickle, one of three opcodes follows a name, and a whole model shows by what rebuilds its parameters.
_NAME_IN_A_STATE = re.compile(
    r"(\.weight|\.bias|param_groups)($|[qr\x94])|(layer|block|expert)s?\.\d+\.|_rebuild_parameter"
)

# The pager, and its ``in_place``.
_chosen: ContextVar[tuple[Lender | None, bool | None] | None] = ContextVar("chosen", default=None)
_for_the_rest: list[tuple[Callable[[], Lender | None], bool | None]] = []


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
    path = pickles.path_to_map(f)
    if path is None or not _names_a_state([pickles.text_of(path)]) or (pager := _pager()) is None:
        return original(f, *args, **kwargs)
    return pickles.load_paged(original, path, pager, f, args, kwargs)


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
