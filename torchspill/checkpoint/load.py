"""``load_checkpoint``."""

import contextlib
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchspill.checkpoint import names, trees
from torchspill.checkpoint.boxes import identity
from torchspill.checkpoint.manifest import damaged
from torchspill.checkpoint.ranks import own_rank, together
from torchspill.checkpoint.reading import Reader
from torchspill.errors import FormatError, OperandError
from torchspill.memory import hooks
from torchspill.nn import Module
from torchspill.quant.files.parts import describe, dtype_name, put_together
from torchspill.quant.packed import PackedTensor

_NAMES_SHOWN = 5


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: names.Optimizers = None
) -> Any:
    """Restores what ``save_checkpoint`` saved, within the budget, and returns this rank's ``extra``.

    The budget and the number of ranks may differ from the save's. A new rank gets rank 0's ``extra``.
    In a process group, every rank must call it. A checkpoint that is damaged, or is another model's, raises
    FormatError before anything is changed.
    """
    folder = Path(path).expanduser()
    with contextlib.ExitStack() as stack:
        load = _Load(folder, stack)
        files = together(lambda: load.check(names.unwrapped(model), names.listed(optimizer)))
        if any(each != files[0] for each in files):
            raise FormatError(f"The ranks see different checkpoints at {folder}. Give them all the same one.")
        together(load.restore)
    return load.extra


class _Load:
    """One rank's part. ``check`` changes nothing, and ``restore`` has nothing left to refuse."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._fills: dict[Hashable, tuple[str, Tensor]] = {}
        self._optimizers: list[tuple[Optimizer, dict[str, Any], dict[int, Tensor]]] = []

    def check(self, model: nn.Module, optimizers: list[Optimizer]) -> list[str]:
        self._model = model
        self._reader = reader = Reader(self._folder, self._stack)
        hooks.adopt_now(model)
        self._state_dict = model.state_dict()
        extras = reader.manifest.extras
        state = reader.value(reader.manifest.state, "the list of its contents")
        extra = reader.value(extras[own_rank() if own_rank() < len(extras) else 0], "extra")
        try:
            self._plan_model(state["model"])
            if optimizers:
                self._plan_optimizers(state, optimizers)
            self.extra = self._fresh(extra)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise damaged(self._folder, f"the list of its contents makes no sense ({error!r})") from error
        for key, target in self._fills.values():
            reader.check(key, target)
        return list(reader.manifest.files)

    def restore(self) -> None:
        with torch.no_grad():
            for key, target in self._fills.values():
                self._reader.fill(key, target)
        # Most of it is in place already. This is for hooks, extra state, and entries that were copies.
        self._model.load_state_dict(self._state_dict)
        for optimizer, state_dict, parameters in self._optimizers:
            optimizer.load_state_dict(state_dict)
            for index, parameter in parameters.items():
                _undo_casts(optimizer.state.get(parameter), state_dict["state"].get(index))
        hooks.adopt_now(self._model, [optimizer for optimizer, *_ in self._optimizers])

    def _fresh(self, skeleton: Any, like: Tensor | None = None) -> Any:
        return trees.with_tensors(skeleton, lambda key: self._to_fill(key, self._reader.blank(key, like)))

    def _to_fill(self, key: str, target: Tensor) -> Tensor:
        tensors = self._reader.manifest.tensors
        dtype, shape, _ = tensors[key]
        if (dtype, shape) != (target.dtype, target.shape):
            raise self._mismatch(
                f"{key!r} is {dtype_name(dtype)} {list(shape)} there, "
                f"and {dtype_name(target.dtype)} {list(target.shape)} here"
            )
        first, _ = self._fills.setdefault(identity(target), (key, target))
        if first != key:
            sums = [{box: blob.crc32 for box, blob in tensors[each].chunks.items()} for each in (first, key)]
            if sums[0] != sums[1]:
                raise self._mismatch(f"{first!r} and {key!r} are tied here, and differ there")
        return target

    def _mismatch(self, cause: str) -> FormatError:
        return FormatError(
            f"The checkpoint {self._folder} does not match: {cause}. Nothing was changed. "
            "Build the model and the optimizer as they were when it was saved."
        )

    def _check_names(self, what: str, saved: Iterable[str], own: Iterable[str]) -> None:
        saved, own = set(saved), set(own)
        causes = [
            f"{where} {', '.join(map(repr, sorted(missing)[:_NAMES_SHOWN]))}"
            + (f" and {len(missing) - _NAMES_SHOWN} more" if len(missing) > _NAMES_SHOWN else "")
            for where, missing in ((f"its {what} lacks", own - saved), (f"this {what} lacks", saved - own))
            if missing
        ]
        if causes:
            raise self._mismatch(", and ".join(causes))

    # --- The model ---

    def _plan_model(self, saved: dict[str, Any]) -> None:
        self._check_names("model", saved, map(names.canonical, self._state_dict))
        for name, current in self._state_dict.items():
            skeleton = saved[names.canonical(name)]
            if name.rpartition(".")[2] == "_extra_state" or not isinstance(current, Tensor):
                self._state_dict[name] = self._fresh(skeleton)
            elif current.is_meta or nn.parameter.is_lazy(current):
                raise OperandError(
                    f"Cannot load into {name!r}: it has no memory yet. Build the model in manager.init(), "
                    "call to_empty() on one from the meta device, or run a lazy module once."
                )
            else:
                self._state_dict[name] = self._plan_tensor(name, current, skeleton)

    def _plan_tensor(self, name: str, current: Tensor, skeleton: Any) -> Tensor:
        key, quantized = trees.key_of(skeleton), trees.quantized_parts(skeleton)
        if key is not None and trees.is_streamed(current):
            return self._to_fill(key, current)
        if quantized is not None and isinstance(current, PackedTensor) and describe(current) == quantized[0]:
            return put_together(list(map(self._to_fill, quantized[1], current.parts())), quantized[0])
        loaded = self._fresh(skeleton, current.qdata if isinstance(current, PackedTensor) else current)
        if not isinstance(loaded, Tensor):
            raise self._mismatch(f"{name!r} is not a tensor there")
        there, here = _description(loaded), _description(current)
        if there[1:] != here[1:] or (there != here and not self._takes_any_format(name)):
            raise self._mismatch(f"{name!r} is {' '.join(there)} there, and {' '.join(here)} here")
        return loaded

    def _takes_any_format(self, name: str) -> bool:
        """Other modules would dequantize or round what they are given."""
        prefix, _, attribute = name.rpartition(".")
        with contextlib.suppress(AttributeError):
            owner = self._model.get_submodule(prefix)
            return isinstance(owner, Module) and attribute in owner._quantizable_buffers
        return False

    # --- The optimizers ---

    def _plan_optimizers(self, state: dict[str, Any], optimizers: list[Optimizer]) -> None:
        there = [f"{each['class']} of {each['groups']} groups" for each in state.get("optimizers", ())]
        here = [f"{names.class_name(each)} of {len(each.param_groups)} groups" for each in optimizers]
        if there != here:
            raise self._mismatch(
                f"the optimizer is {', '.join(there) or 'absent'} there, and {', '.join(here)} here"
            )
        saved_groups, saved_state = iter(state["optimizer"]["param_groups"]), state["optimizer"]["state"]
        all_groups = names.groups_by_name(self._model, optimizers)
        for optimizer, groups, described in zip(optimizers, all_groups, state["optimizers"], strict=True):
            state_dict = self._fresh(described["others"]) | {"param_groups": []}
            parameters: dict[int, Tensor] = {}
            for group in groups:
                settings = self._fresh(next(saved_groups))
                self._check_names("optimizer's group", settings["params"], group)
                settings.pop("param_names", None)  # The optimizer keeps its own, which are in its order.
                settings["params"] = list(range(len(parameters), len(parameters) + len(group)))
                state_dict["param_groups"].append(settings)
                for index, (name, parameter) in zip(settings["params"], group.items(), strict=True):
                    parameters[index] = parameter
                    if name in saved_state:
                        state_dict["state"][index] = self._fresh(saved_state[name], parameter)
            self._optimizers.append((optimizer, state_dict, parameters))


def _description(tensor: Tensor) -> tuple[str, str, str]:
    kind = "unquantized"
    if isinstance(tensor, PackedTensor):
        kind = "/".join(map(str, tensor._settings())) + " transposed" * tensor._transposed
    return kind, dtype_name(tensor.dtype), str(list(tensor.shape))


def _undo_casts(state: Any, saved: Any) -> None:
    """torch casts state to its parameter's dtype, which loses bits where the optimizer kept more."""
    if isinstance(state, dict) and isinstance(saved, dict):
        for name, value in saved.items():
            current = state.get(name)
            if isinstance(value, Tensor) and isinstance(current, Tensor) and value.dtype != current.dtype:
                state[name] = value.to(current.device)
