"""``load_checkpoint``."""

import contextlib
import functools
import math
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._progress import with_progress
from torchspill._ranks import own_rank, rank_count
from torchspill._sizes import KIB
from torchspill.checkpoint import names, state_trees, trees
from torchspill.checkpoint.boxes import identity, placed, stored_parts
from torchspill.checkpoint.dense_stacks import expand_as_saved
from torchspill.checkpoint.manifest import damaged
from torchspill.checkpoint.optimizer_load import OptimizerLoad
from torchspill.checkpoint.optimizers import Optimizer, Optimizers, class_names, groups_by_name, listed
from torchspill.checkpoint.ranks import together
from torchspill.checkpoint.reading import Reader
from torchspill.errors import FormatError, OperandError
from torchspill.memory.attach import hooks
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.nn import Module
from torchspill.nn.stacks import warn_of_dense_stacks
from torchspill.quant.files.parts import describe, dtype_name
from torchspill.quant.packed import PackedTensor

_NAMES_SHOWN = 5
# Smaller ones, such as a generator's state, may go to code that needs their address.
_SMALLEST_PAGED_EXTRA = 64 * KIB


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restores what ``save_checkpoint`` saved, within the budget, and returns this rank's ``extra``.

    The budget and the number of ranks may differ from the save's. A new rank gets rank 0's ``extra``.
    In a process group, every rank must call it. A checkpoint that is damaged, or is another model's, raises
    FormatError before anything is changed.
    """
    folder = Path(os.path.expanduser(path))
    with contextlib.ExitStack() as stack:
        load = _Load(folder, stack)
        with contextlib.ExitStack() as undo:
            files = together(lambda: load.check(names.unwrapped(model), listed(optimizer), undo))
            if any(each != files[0] for each in files):
                raise FormatError(
                    f"The ranks see different checkpoints at {folder}. Give them all the same one."
                )
            undo.pop_all()
        together(load.restore)
    if load.expanded:
        warn_of_dense_stacks(load.expanded)
    return load.extra


class _Load:
    """One rank's part. ``undo`` takes back what ``check`` changes, and ``restore`` refuses nothing."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._fills: dict[Hashable, tuple[str, Tensor]] = {}
        self._optimizers: list[OptimizerLoad] = []
        self._state_tensors: dict[str, Tensor] = {}

    def check(self, model: nn.Module, optimizers: list[Optimizer], undo: contextlib.ExitStack) -> list[str]:
        self._model = model
        self._reader = reader = Reader(self._folder, self._stack, own_rank(), rank_count())
        hooks.adopt_now(model)
        self._buffers = {
            f"model.{names.canonical(n)}" for n, _ in model.named_buffers(remove_duplicate=False)
        }
        held = (private.local_part(tensor) for tensor in (*model.parameters(), *model.buffers()))
        held = (tensor.qdata if isinstance(tensor, PackedTensor) else tensor for tensor in held)
        self._paged = next((tensor.detach() for tensor in held if isinstance(tensor, PagedTensor)), None)
        state, extra = reader.state(), reader.extra()
        try:
            self.expanded = expand_as_saved(model, optimizers, state, undo)
            self._state_dict = model.state_dict()
            self._plan_model(state["model"])
            if optimizers:
                self._plan_optimizers(state, optimizers)
            self.extra = trees.with_tensors(extra, self._extra_tensor)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise damaged(self._folder, f"the list of its contents makes no sense ({error!r})") from error
        for key, target in with_progress("checking the checkpoint", self._fills.values()):
            reader.check(key, target)
        return list(reader.manifest.files)

    def restore(self) -> None:
        with torch.no_grad():
            for key, target in with_progress("loading", self._fills.values()):
                self._reader.fill(key, target)
        # Most of it is in place already. This is for hooks, extra state, and entries that were copies.
        self._model.load_state_dict(self._state_dict)
        holders = [holder for optimizer in self._optimizers for holder in optimizer.restore()]
        hooks.adopt_now(self._model, [each for each in holders if isinstance(each, torch.optim.Optimizer)])

    def _fresh(self, skeleton: Any, beside: Tensor | None = None) -> Any:
        return trees.with_tensors(skeleton, lambda key: self._to_fill(key, self._reader.blank(key, beside)))

    def _extra_tensor(self, key: str) -> Tensor:
        beside = self._paged if self._is_large(key) else None
        return self._to_fill(key, self._reader.blank(key, beside, private.CPU))

    def _is_large(self, key: str) -> bool:
        dtype, shape, *_ = self._reader.tensors[key]
        return math.prod(shape) * dtype.itemsize >= _SMALLEST_PAGED_EXTRA

    def _to_fill(self, key: str, target: Tensor) -> Tensor:
        tensors = self._reader.tensors
        dtype, shape, *_ = tensors[key]
        if key in self._reader.in_doubt and key.partition(":")[0] not in self._buffers:
            raise self._mismatch(f"each of its {len(self._reader.manifest.ranks)} ranks has its own {key!r}")
        if (dtype, shape) != (target.dtype, target.shape):
            raise self._mismatch(
                f"{key!r} is {dtype_name(dtype)} {list(shape)} there, "
                f"and {dtype_name(target.dtype)} {list(target.shape)} here"
            )
        first, _ = self._fills.setdefault(identity(target), (key, target))
        if tensors[first].checksums() != tensors[key].checksums():
            raise self._mismatch(f"{first!r} and {key!r} are tied here, and differ there")
        if any(size > 1 and not stride for size, stride in zip(shape, target.stride(), strict=True)):
            raise OperandError(f"Cannot load into {key!r}: it is expanded. Register a clone() of it.")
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
        if key is not None and self._resizes_itself(name):
            return self._fresh(skeleton)
        if key is not None and trees.is_streamed(current):
            return self._to_fill(key, current)
        local = private.local_part(current)
        if quantized is not None and isinstance(local, PackedTensor) and describe(local) == quantized[0]:
            for part_key, part in zip(quantized[1], stored_parts(current), strict=False):
                self._to_fill(part_key, part)
            return current
        loaded = self._fresh(skeleton, self._paged)
        if not isinstance(loaded, Tensor):
            raise self._mismatch(f"{name!r} is not a tensor there")
        there, here = _description(loaded), _description(current)
        if there[1:] != here[1:] or (there != here and not self._takes_any_format(name)):
            cause = f"{name!r} is {' '.join(there)} there, and {' '.join(here)} here"
            is_only_packed = there[1:] == here[1:] and not isinstance(loaded, PackedTensor)
            raise self._mismatch(
                cause + ", so name it in skip= where the model is quantized" * is_only_packed
            )
        return loaded

    def _takes_any_format(self, name: str) -> bool:
        """Other modules would dequantize or round what they are given."""
        owner = self._owner(name)
        return isinstance(owner, Module) and name.rpartition(".")[2] in owner._quantizable_buffers

    def _resizes_itself(self, name: str) -> bool:
        """The buffers of quantization-aware training take the shape that they are given."""
        classes = type(self._owner(name)).__mro__
        return any(cls.__name__ in ("ObserverBase", "FakeQuantizeBase") for cls in classes)

    def _owner(self, name: str) -> nn.Module | None:
        try:
            return self._model.get_submodule(name.rpartition(".")[0])
        except AttributeError:  # A hook has renamed it.
            return None

    # --- The optimizers ---

    def _plan_optimizers(self, state: dict[str, Any], optimizers: list[Optimizer]) -> None:
        saved, all_groups = state.get("optimizers", []), groups_by_name(self._model, optimizers)
        if len(saved) != len(optimizers) or any(
            described["class"] not in class_names(optimizer) or described["groups"] != len(groups)
            for described, optimizer, groups in zip(saved, optimizers, all_groups, strict=True)
        ):
            there = ", ".join(f"{each['class']} of {each['groups']} groups" for each in saved)
            here = ", ".join(
                f"{class_names(optimizer)[0]} of {len(groups)} groups"
                for optimizer, groups in zip(optimizers, all_groups, strict=True)
            )
            raise self._mismatch(f"the optimizer is {there or 'absent'} there, and {here} here")
        self._parameters = names.parameters(self._model)
        saved_groups = list(state["optimizer"]["param_groups"])
        for described, optimizer, groups in zip(saved, optimizers, all_groups, strict=True):
            settings = [saved_groups.pop(0) for _ in groups]
            for saved_group, group in zip(settings, groups, strict=True):
                self._check_names("optimizer's group", saved_group["params"], group)
            load = OptimizerLoad(optimizer, groups, described, settings)
            if difference := load.difference():
                raise self._mismatch(difference)
            load.plan(state["optimizer"]["state"], self._unpack)
            self._optimizers.append(load)

    def _unpack(self, skeleton: Any, owner: str | None) -> Any:
        return state_trees.unpack(skeleton, self._parameters, functools.partial(self._state_tensor, owner))

    def _state_tensor(self, owner: str | None, stand_in: dict[str, Any]) -> Tensor:
        """What was one tensor is one again."""
        key = trees.key_of(stand_in)
        assert key is not None
        if key not in self._state_tensors:
            target = self._blank_state(key, stand_in.get("of", owner), stand_in.get("beside"))
            if "strides" in stand_in and not private.is_distributed(target):
                target = target.new_empty_strided(target.shape, stand_in["strides"])
            self._state_tensors[key] = self._to_fill(key, target)
        return self._state_tensors[key]

    def _blank_state(self, key: str, owner: str | None, beside: str | None) -> Tensor:
        """It follows its parameter to other ranks, if it was laid out as that was."""
        stored, name = self._reader.tensors[key], owner or beside
        if name not in self._parameters:
            return self._reader.blank(key)
        parameter = self._parameters[name].detach()
        if owner is None and stored.placements is None:
            if self._is_large(key):
                return self._reader.blank(key, parameter)
            return torch.empty(stored.shape, dtype=stored.dtype, device=parameter.device)
        saved_parameter = self._reader.tensors.get(f"model.{name}")
        follows = saved_parameter is None or stored.placements == saved_parameter.placements
        if follows and stored.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=stored.dtype)
        target = self._reader.blank(key, parameter)
        if private.is_distributed(parameter) and (
            stored.placements is not None or (follows and stored.shape)
        ):
            target = placed(target, parameter, stored.placements)
        return target


def _description(tensor: Tensor) -> tuple[str, str, str]:
    kind = "unquantized"
    if isinstance(local := private.local_part(tensor), PackedTensor):
        kind = "/".join(map(str, local._settings())) + " transposed" * local._transposed
    return kind, dtype_name(tensor.dtype), str(list(tensor.shape))
