"""The manager: what users hold."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._atomic import replacing
from torchspill._host_memory import available_host_bytes
from torchspill._sizes import format_size
from torchspill._torch_version import check_a_newer_torch
from torchspill.errors import BudgetError, OptionError, TorchspillError
from torchspill.memory.attach import hooks, readers
from torchspill.memory.attach.moving import move
from torchspill.memory.attach.swapping import give_back
from torchspill.memory.attach.tracker import Tracker
from torchspill.memory.attach.weight_files import check_in_place
from torchspill.memory.budget import Budget
from torchspill.memory.options import Options
from torchspill.memory.paged.lender import Lender
from torchspill.memory.paged.residence import Residence
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.pager.allocator import Allocator
from torchspill.memory.report.page import timeline_page
from torchspill.memory.report.stats import Stats, collect_stats
from torchspill.memory.report.text import format_report
from torchspill.memory.stateful import Ledger
from torchspill.memory.stateful.storage import PagedStorage
from torchspill.memory.tiers.disk import DiskTier
from torchspill.quant.packed import PackedTensor


class Manager:
    """Pages the tensors of one or more models between GPU, RAM and disk.

    Args:
        budget: The cap on managed memory where compute runs. Bytes, a size such as ``"512MiB"``, a dict of
            these by tier (``{"cuda": "20GiB", "cpu": "48GiB", "disk": "1TB"}``), or ``"auto"``: what is
            free, less the measured peak of unmanaged memory. A host is divided among its ranks.
        device: A GPU that managed models move to. By default, a model computes where it is.
        spill_dir: The folder for the unnamed spill file. By default, ``~/.cache/torchspill``.
        placement: What stays on a GPU: ``"auto"``, ``"cpu"`` or ``"cuda"``.
        eviction: ``"heap"`` evicts what is needed farthest ahead, ``"queue"`` what was used longest ago.
        activations: Whether to page the tensors that are saved for the backward pass.
        tune_allocator: Whether to change allocators, for the whole process: malloc, so that RSS follows the
            budget, and CUDA's, so that any op that runs out of memory gets room.
        checksums: Whether to check each block that comes back from the spill file.
        update_on: ``"cpu"`` keeps optimizer state in RAM and runs the update there, beside a GPU. The bits
            are then those of the CPU's kernels.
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
        checksums: bool = False,
        update_on: str = "device",
    ) -> None:
        check_a_newer_torch()
        options = Options(budget, device, placement, eviction, update_on)
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise OptionError(f"spill_dir must be the path of a folder, not {spill_dir!r}.")
        switches = {"activations": activations, "tune_allocator": tune_allocator, "checksums": checksums}
        for name, value in switches.items():
            if value not in (True, False):
                raise OptionError(f"{name} must be True or False, not {value!r}.")
        folder = None if spill_dir is None else Path(spill_dir).expanduser().absolute()
        self._device = options.gpu
        self._pager = Lender(
            options, DiskTier(folder, options.disk_budget, checksums), Allocator(tune_allocator)
        )
        self._tracker = Tracker(self, self._pager, activations)
        self._residence = Residence(self._pager)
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
            adopter.check_model(model, self._device)
        self._move(model)
        with self._open():
            with adopter.without_reducers(model):
                self._tracker.adopt_whole(model, rename=True, spare_graphs=False)
            self._tracker.names_are_partial = False
            adopter.warn_of_shared()
            self._pager.measure_anew()
        return self

    @contextmanager
    def init(self, *, in_place: bool | None = None) -> Iterator[None]:
        """Modules that are built or loaded inside are managed from birth, and so never in memory whole.

        They are built where they would be without it, and move to the manager's ``device`` at the end.
        ``in_place`` is as for ``hf.from_pretrained``.
        """
        check_in_place(in_place)
        with self._building() as built, readers.reading_into(self._pager, in_place):
            yield
        for module in hooks.outermost(built):
            with self._open():  # Loaders write straight into a module's tables, which no hook sees.
                self._tracker.adopt(module, rename=True, spare_graphs=True)
            if self._move(module):
                hooks.adopt_now(module)

    def _move(self, model: nn.Module) -> bool:
        """Whether any of it had to go to the manager's GPU."""
        return self._device is not None and move(model, self._device, self._tracker.adopter, self._pager)

    def _building(self) -> AbstractContextManager[hooks.Built]:
        with self._open():
            return hooks.building(self._tracker)

    @contextmanager
    def resident(self, *tensors_or_modules: Tensor | nn.Module | Iterable[Tensor]) -> Iterator[None]:
        """Holds tensors in memory, within the budget, with real addresses for kernels that take pointers."""
        wrappers = [t for t in _tensors_of(tensors_or_modules) if isinstance(t, PagedTensor)]
        with self._residence.holding(wrappers):
            yield

    def stats(self) -> Stats:
        with self._pager.exclusive():
            self._pager.tidy()
            self._pager.note_peaks()
            return collect_stats(self._pager)

    def report(self) -> str:
        """The stats, for people, and what would help."""
        with self._pager.exclusive():
            return format_report(self.stats(), self._tracker.habits, self._pager, self._tracker.models())

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page: the last step's memory by tier and kind, its transfers and its stalls."""
        with self._pager.exclusive():
            step = self._pager.timeline.last_step()
        page = timeline_page(step, self.report())
        with replacing(os.path.expanduser(path)) as partial:
            partial.write_text(page, encoding="utf-8", errors="backslashreplace")

    def close(self, discard: bool = False) -> None:
        """Gives ordinary tensors back and frees the rest. Refuses, changing nothing, if they would not fit.

        With ``discard``, the values are dropped instead, and using such a tensor is an error.
        """
        pager = self._pager
        with pager.exclusive():
            if pager.closed:
                return
            gc.collect()  # What is only garbage need not fit, and holds nothing.
            pager.leases.collect(wait=True)
            if not discard:
                pager.catch_up_all()
            pager.tidy()
            # The traceback of an interrupt in its finalizer may keep one that has died.
            storages = [storage for storage in pager.storages if storage.backing.alive]
            for storage in storages:
                if storage.resident is not None or storage.is_pinned():
                    raise TorchspillError(
                        f"Cannot close while the {storage.label} is held in memory. "
                        "Leave manager.resident(), and delete the arrays that were made from it there."
                    )
            if discard:
                for storage in storages:
                    pager.discard(storage)
            else:
                self._make_ordinary(storages)
                give_back(storages)
            pager.close()
        self._tracker.stop_saving()
        hooks.remove(self._tracker)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Manager cannot be pickled or copied. Keep it out of the attributes of a model.")

    def _make_ordinary(self, storages: list[PagedStorage]) -> None:
        pager = self._pager
        paged = [storage for storage in storages if storage.ordinary is None]
        # What is in memory goes first, as it only changes places.
        paged.sort(key=lambda storage: not storage.is_at_hand())
        on_host = sum(storage.nbytes for storage in paged if not storage.on_gpu)
        _check_fits(on_host - pager.ram.host.used_bytes, available_host_bytes(), "memory")
        if (gpu := pager.gpu) is not None:
            on_gpu = sum(storage.nbytes for storage in paged if storage.on_gpu)
            _check_fits(on_gpu - gpu.room.used_bytes, gpu.gpu.capacity() - gpu.gpu.usage().now, "GPU memory")
        for storage in [storage for storage in storages if storage.lives_in_its_window()]:
            pager.resizable(storage)
        for storage in paged:
            pager.make_ordinary(storage, storage.outside() or pager.copy_out(storage, 0, storage.nbytes))
            pager.ram.host.close()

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


def _check_fits(needed: int, available: int, memory: str) -> None:
    if needed > available:
        raise BudgetError(
            f"Cannot close: ordinary tensors would need {format_size(needed)} more {memory}, and only "
            f"{format_size(available)} is free. Delete the optimizer and the gradients first, or save "
            "what you need and call close(discard=True)."
        )


def _tensors_of(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            local = private.local_part(item)
            yield from local.parts() if isinstance(local, PackedTensor) else [local]
        elif isinstance(item, nn.Module):
            yield from _tensors_of((*item.parameters(), *item.buffers()))
        elif isinstance(item, Iterable) and not isinstance(item, str):
            yield from _tensors_of(item)
        elif item is not None:  # A missing bias or gradient.
            raise TypeError(f"resident() takes tensors and modules, not {type(item).__name__}.")
