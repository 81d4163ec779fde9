"""Follows the user's loop: finds where each pass begins, and adopts what has appeared since the last."""

import functools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.attach import hooks, host_update
from torchspill.memory.attach.activations import Activations
from torchspill.memory.attach.adoption import Adopter, refuse_scripted
from torchspill.memory.attach.changes import ModelAsWalked
from torchspill.memory.attach.compiled import prepare_if_compiled
from torchspill.memory.attach.sharding import Shard
from torchspill.memory.attach.swapping import can_swap
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.report.advice import Habits
from torchspill.memory.report.overhead import Cause, Models, name_the_peaks
from torchspill.quant.packed import PackedTensor


class _Calls(threading.local):
    """By id: the outermost managed module that this thread is in, and the one that pushed the hooks."""

    outermost: int | None = None
    saving: int | None = None


class Tracker:
    """The hooks' listener for one manager."""

    def __init__(self, owner: object, pager: Lender, activations: bool) -> None:
        self.owner = weakref.ref(owner)
        self.adopter = Adopter(pager)
        # A tensor that is adopted as it is registered gets its full name at the next forward pass.
        self.names_are_partial = False
        # Under ``torchspill run``. A scripted model is then left outside the budget, and not refused.
        self.takes_every_model = False
        self.habits = Habits(pager.options.updates_on_the_cpu)
        self._pager = pager
        self._activations = Activations(pager) if activations else None
        self._calls = _Calls()
        self._walked: dict[int, tuple[weakref.ref[nn.Module], ModelAsWalked]] = {}
        # What holds a parameter that was stepped so is the optimizer's hook, and not a graph yet to be run.
        self._stepped_in_backward = False
        self._opener: int | None = None
        self._places: dict[int, Cause] = {}
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def adopt(self, model: nn.Module, *, rename: bool, spare_graphs: bool) -> None:
        for module in model.modules():
            hooks.watch(module, self)
        if self.takes_every_model:
            self.adopter.leave_scripted(model)
        self.adopter.adopt_model(model, rename=rename, spare_graphs=spare_graphs)

    def adopt_whole(self, model: nn.Module, *, rename: bool, spare_graphs: bool) -> None:
        """Like ``adopt``, with the shards and aliases that no module lists."""
        for module in model.modules():
            hooks.watch(module, self)
            prepare_if_compiled(module)
        if self.takes_every_model:
            self.adopter.leave_scripted(model)
        shards = self.adopter.sharding.find(functools.partial(hooks.is_watched, self))
        self.adopter.adopt_model(model, rename=rename, spare_graphs=spare_graphs)
        self._finish_adopting(shards)

    def _finish_adopting(self, shards: list[Shard]) -> None:
        self.adopter.adopt_shards(shards)
        self.adopter.adopt_aliases()
        self._pager.page_all_unshared()

    def adopt_now(self, models: list[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        with self._pager.exclusive():
            for optimizer in optimizers:
                self.adopter.adopt_optimizer(optimizer)
            for model in models:
                self.adopt_whole(model, rename=False, spare_graphs=True)

    def before_forward(self, module: nn.Module) -> None:
        calls = self._calls
        # Ctrl-C skips after_forward, so the same module starting again is taken as a fresh start.
        if calls.outermost in (None, id(module)):
            if not self._pager.in_own_process:  # A worker may call a part that has no weights.
                return
            calls.outermost, calls.saving = id(module), None
            self.stop_saving()
            self._pager.in_forward, self._pager.whereabouts.module = True, None
            if not private.in_backward():  # Checkpointing calls modules again from there.
                self._begin_forward(module)
            else:
                self.habits.recomputes = True
        self._pager.whereabouts.module = id(module)
        if self._activations is not None and torch.is_grad_enabled() and not self._activations.is_current():
            self._activations.start()
            if self._activations.is_current():
                calls.saving = id(module)

    @private.never_compiled
    def _begin_forward(self, module: nn.Module) -> None:
        with self._pager.exclusive():
            self._roots[id(module)] = module
            rename, self.names_are_partial = self.names_are_partial, False
            self._adopt_what_is_new(module, rename)
            if self._pager.forecast.updated or self._opener == id(module) or self._opener not in self._roots:
                self._opener = id(module)
                self.habits.note_pass(self._pager.ram.transfers, self._pager.gpu)
                self._pager.begin_pass(id(module), torch.is_grad_enabled())

    def _adopt_what_is_new(self, model: nn.Module, rename: bool) -> None:
        reference, walked = self._walked.get(id(model), (None, None))
        stepped, self._stepped_in_backward = self._stepped_in_backward, False
        if rename or stepped or walked is None or not walked.is_current():
            self.adopt_whole(model, rename=rename, spare_graphs=not stepped)
            reference = reference or weakref.ref(model, functools.partial(self._walked.pop, id(model)))
            self._walked[id(model)] = reference, ModelAsWalked(model)
            return
        shards = self.adopter.sharding.find(functools.partial(hooks.is_watched, self))
        self.adopter.adopt_tensors(walked.other_tensors(), rename=False, spare_graphs=True)
        self._finish_adopting(shards)

    def after_forward(self, module: nn.Module) -> None:
        calls = self._calls
        if calls.saving == id(module):
            calls.saving = None
            self.stop_saving()
        if calls.outermost == id(module):
            if id(module) in self._roots and not private.in_backward():
                self._pager.note_peaks()  # Where nothing moves, the next op of ours may be the update.
                name_the_peaks(self._pager, self._roots.values(), self._places)
            calls.outermost, self._pager.in_forward = None, False
            self.adopter.sharding.after_forward()

    def models(self) -> Models:
        name_the_peaks(self._pager, self._roots.values(), self._places)
        return Models(
            functools.partial(hooks.is_watched, self),
            self._places,
            self.adopter.left_unpaged(),
            self.takes_every_model,
        )

    def stop_saving(self) -> None:
        if self._activations is not None:
            self._activations.stop()

    @private.never_compiled
    def around_optimizer_step(self, optimizer: torch.optim.Optimizer, *, after: bool) -> None:
        if not self._pager.in_own_process:
            return
        self._pager.in_forward = False  # Ctrl-C skips after_forward.
        name_the_peaks(self._pager, self._roots.values(), self._places)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        with self._pager.exclusive():
            if after and not private.in_backward() and not all(map(_is_adopted, parameters)):
                # Graphs are finished now, so what they held back (lazy modules) can be adopted.
                for root in list(self._roots.values()):
                    if any(map({id(p) for p in parameters}.__contains__, map(id, root.parameters()))):
                        self.adopt(root, rename=False, spare_graphs=False)
            if after and private.in_backward() and any(map(can_swap, parameters)):
                self._stepped_in_backward = True
            if not any(map(self.adopter.pages, parameters)):
                return
            if not after:
                if private.compiles_its_update(optimizer):
                    raise TorchspillError(
                        f"{type(optimizer).__name__} compiles its update, which cannot trace a paged "
                        'tensor. Call step() inside `with torch.compiler.set_stance("force_eager"):`.'
                    )
                self._pager.deferrals.note_step(id(optimizer))
                self.habits.note_step(optimizer)
                if self._pager.options.updates_on_the_cpu:
                    host_update.announce(optimizer, self.adopter.pages)
            self.adopter.adopt_optimizer(optimizer)
            self.adopter.adopt_aliases()
            self._pager.page_all_unshared()

    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if not private.other_holders(parameter):
            with self._pager.exclusive():
                self.adopter.adopt_parameter(parameter, self._partial_name(module, name))

    def on_buffer(self, module: nn.Module, name: str, buffer: Tensor) -> None:
        if self._calls.outermost is None:
            with self._pager.exclusive():
                self.adopter.adopt_buffer(buffer, self._partial_name(module, name))

    def on_submodule(self, submodule: nn.Module) -> None:
        if not self.takes_every_model:
            refuse_scripted(submodule)
        with self._pager.exclusive():
            self.names_are_partial = True
            self.adopt(submodule, rename=False, spare_graphs=True)

    def _partial_name(self, module: nn.Module, name: str) -> str:
        self.names_are_partial = True
        return f"{type(module).__name__}.{name}"


def _is_adopted(parameter: Tensor) -> bool:
    return isinstance(parameter, PagedTensor) or isinstance(
        private.local_part(parameter), PagedTensor | PackedTensor
    )
