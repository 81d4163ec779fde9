"""The manager: what users hold."""

import gc
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchspill import _libc
from torchspill import _torch_private as private
from torchspill._host_memory import available_host_bytes, ranks_on_this_host
from torchspill._sizes import format_size
from torchspill.errors import BudgetError, OptionError, TorchspillError
from torchspill.memory import hooks
from torchspill.memory.adoption import give_back
from torchspill.memory.allocator import Allocator
from torchspill.memory.budget import Budget, parse_budget
from torchspill.memory.pager import Pager
from torchspill.memory.pins import show_to_forks
from torchspill.memory.policies import Room, policy_named
from torchspill.memory.report import Stats, collect_stats, format_report
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.paged import PagedTensor
from torchspill.memory.stateful.storage import Mode, PagedStorage, Pin, Span, storage_of
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tracker import Tracker
from torchspill.quant.packed import PackedTensor


class Manager:
    """Pages the tensors of one or more models between RAM and disk.

    Args:
        budget: The cap on managed memory. Bytes, a size such as ``"512MiB"``, a dict of these by tier
            (``{"cpu": "48GiB", "disk": "1TB"}``), or ``"auto"``: what the machine or container has free,
            divided among its ranks, less the measured peak of unmanaged memory.
        device: Where compute runs. Only the CPU is supported.
        spill_dir: The folder for the unnamed spill file. By default, ``~/.cache/torchspill``.
        placement: What stays on a GPU: ``"auto"``, ``"cpu"`` or ``"cuda"``.
        eviction: ``"heap"`` evicts what is needed farthest ahead, ``"queue"`` what was used longest ago.
        activations: Whether to page the tensors that are saved for the backward pass.
        tune_allocator: Whether to change malloc's settings, for the whole process, so that RSS follows
            the budget.
    """

    def __init__(
        self,
        budget: Budget = "auto",
        *,
        device: torch.device | str | int | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        placement: str = "auto",
        eviction: str = "heap",
        activations: bool = True,
        tune_allocator: bool = True,
    ) -> None:
        budgets = parse_budget(budget, "cpu")
        policy = policy_named(placement)
        if eviction not in ("heap", "queue"):
            raise OptionError(f'eviction must be "heap" or "queue", not {eviction!r}.')
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise OptionError(f"spill_dir must be the path of a folder, not {spill_dir!r}.")
        for name, value in (("activations", activations), ("tune_allocator", tune_allocator)):
            if value not in (True, False):
                raise OptionError(f"{name} must be True or False, not {value!r}.")
        _check_device(device, placement)
        if budgets["cuda"] is not None:
            warnings.warn('budget["cuda"] has no effect: compute runs on the CPU.', stacklevel=2)
        disk = DiskTier(
            None if spill_dir is None else Path(spill_dir).expanduser().absolute(), budgets["disk"]
        )
        resident = sum(_libc.resident_bytes())
        room = Room(
            "cpu", available_host_bytes() // ranks_on_this_host() + resident, budgets["cpu"], resident
        )
        self._pager = Pager(room, policy, disk, eviction, Allocator(tune_allocator))
        self._tracker = Tracker(self, self._pager, activations)
        hooks.add(self._tracker)

    @property
    def ledger(self) -> Ledger:
        """The bytes of this manager's blocks, by tier and by state."""
        with self._pager.exclusive():
            self._pager.tidy()
        return self._pager.ledger

    def manage(self, model: nn.Module) -> "Manager":
        """Pages the model's parameters and large buffers, and from now on whatever training adds to them."""
        _check_is_module(model)
        with self._open():
            adopter = self._tracker.adopter
            adopter.check_model(model)
            with adopter.without_reducers(model):
                self._tracker.adopt_whole(model, rename=True, spare_graphs=False)
            self._tracker.names_are_partial = False
            adopter.warn_of_shared()
            self._pager.measure_anew()
        return self

    @contextmanager
    def init(self) -> Iterator[None]:
        """Modules that are built inside are managed from birth, so the whole model is never in memory."""
        with self._open():
            pass
        with hooks.building(self._tracker):
            yield

    @contextmanager
    def resident(self, *tensors_or_modules: Tensor | nn.Module | Iterable[Tensor]) -> Iterator[None]:
        """Holds tensors in memory, within the budget, with real addresses for kernels that take pointers."""
        pager = self._pager
        wrappers = [t for t in _tensors_of(tensors_or_modules) if isinstance(t, PagedTensor)]
        for storage in map(storage_of, wrappers):
            if storage.pager is not pager:
                raise TorchspillError(f"The {storage.label} belongs to another manager: use its resident().")
        pin = Pin({})
        storages: list[PagedStorage] = []
        try:
            with pager.exclusive():
                pager.prepare()
                # Those that an enclosing resident() holds are its to let go.
                storages = [s for s in dict.fromkeys(map(storage_of, wrappers)) if s.resident is None]
                # What is deferred needs room to run, which these are about to take.
                if not pager.has_room_for(pager.pins.nbytes + sum(s.nbytes for s in storages)):
                    pager.catch_up_all()
                pager.deferrals.catch_up(storages)
                pin = pager.pin("resident()", [Span(s, 0, s.nbytes, Mode.WRITE) for s in storages])
                show_to_forks(pin)
                for storage in storages:
                    pager.note_write(storage)
                    storage.resident = pin.storages[storage]
                for wrapper in wrappers:
                    storage_of(wrapper).repoint(wrapper, pager.share(storage_of(wrapper), on_disk=False))
            yield
        finally:
            with pager.exclusive():
                for storage in storages:
                    storage.resident = None
                    storage.recall()
                pager.unpin(pin, succeeded=True)

    def stats(self) -> Stats:
        with self._pager.exclusive():
            self._pager.tidy()
            return collect_stats(self._pager)

    def report(self) -> str:
        """The stats, for people."""
        return format_report(self.stats())

    def close(self, discard: bool = False) -> None:
        """Gives ordinary tensors back and frees the rest. Refuses, changing nothing, if they would not fit.

        With ``discard``, the values are dropped instead, and using such a tensor is an error.
        """
        pager = self._pager
        with pager.exclusive():
            if pager.closed:
                return
            gc.collect()  # What is only garbage need not fit, and holds nothing.
            pager.pins.end_loans(wait=True)
            if not discard:
                pager.catch_up_all()
            pager.tidy()
            storages = list(pager.storages)
            for storage in storages:
                if storage.resident is not None or any(block.pins for block in storage.blocks):
                    raise TorchspillError(
                        f"Cannot close while the {storage.label} is held in memory. "
                        "Leave manager.resident(), and delete the arrays that were made from it there."
                    )
            if discard:
                for storage in storages:
                    pager.discard(storage)
            else:
                self._make_ordinary()
                give_back(storages)
            pager.close()
        self._tracker.stop_saving()
        hooks.remove(self._tracker)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Manager cannot be pickled or copied. Keep it out of the attributes of a model.")

    def _make_ordinary(self) -> None:
        pager = self._pager
        paged = [storage for storage in pager.storages if storage.ordinary is None]
        # What is in memory goes first, as it only changes places.
        paged.sort(key=lambda storage: not storage.backing.blocks_in_memory)
        needed = sum(storage.nbytes for storage in paged) - pager.mover.host.used_bytes
        available = available_host_bytes()
        if needed > available:
            raise BudgetError(
                f"Cannot close: ordinary tensors would need {format_size(needed)} more memory, and only "
                f"{format_size(available)} is free. Delete the optimizer and the gradients first, or save "
                "what you need and call close(discard=True)."
            )
        for storage in paged:
            pager.make_ordinary(storage, pager.copy_out(storage, 0, storage.nbytes))
            pager.mover.host.close()

    def _open(self) -> AbstractContextManager[None]:
        if self._pager.closed:
            raise TorchspillError("This manager is closed. Make a new one.")
        return self._pager.exclusive()


def manage(model: nn.Module, budget: Budget = "auto", **options: Any) -> Manager:
    """Pages ``model`` under a new Manager, which takes the same options. The model keeps it alive."""
    _check_is_module(model)
    return Manager(budget, **options).manage(model)


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"manage() takes a torch.nn.Module, not {type(model).__name__}.")


def _check_device(device: torch.device | str | int | None, placement: str) -> None:
    try:
        on_cpu = device is None or (not isinstance(device, int) and torch.device(device).type == "cpu")
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"Cannot read device={device!r}: {error}") from error
    if not on_cpu or placement == "cuda":
        asked = 'placement="cuda"' if on_cpu else f"device={device!r}"
        raise OptionError(f"{asked} needs a GPU tier, which torchspill does not have yet. Leave it out.")


def _tensors_of(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, PackedTensor):
            yield from item.parts()
        elif isinstance(item, Tensor):
            yield private.local_part(item)
        elif isinstance(item, nn.Module):
            yield from _tensors_of((*item.parameters(), *item.buffers()))
        elif isinstance(item, Iterable) and not isinstance(item, str):
            yield from _tensors_of(item)
        elif item is not None:  # A missing bias or gradient.
            raise TypeError(f"resident() takes tensors and modules, not {type(item).__name__}.")
