"""What ``torchspill run`` does inside a program: one manager takes every model, and is made for the first."""

import atexit
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from torchspill._ranks import own_rank, rank_count
from torchspill.cli.run import SETTINGS
from torchspill.memory import Manager
from torchspill.memory.attach import hooks, readers
from torchspill.memory.attach.tracker import Tracker
from torchspill.memory.paged.lender import Lender


def start() -> None:
    if SETTINGS in os.environ:
        settings = json.loads(os.environ[SETTINGS])
        in_place, process = settings.pop("in_place"), _Process(**settings)
        hooks.give_the_rest_to(process.tracker)
        readers.read_the_rest_into(process.pager, in_place)


class _Process:
    def __init__(self, options: dict[str, Any], report: bool, timeline: str | None) -> None:
        self._options, self._report, self._timeline = options, report, timeline
        self._managers: dict[int, Manager] = {}  # By process, as a rank may be forked.
        self._lock = threading.Lock()
        self._rank: int | None = None

    def _manager(self) -> Manager | None:
        if get_worker_info() is not None:
            return None
        if rank_count() > 1:  # By the exit, the program may have left its group.
            self._rank = own_rank()
        with self._lock:
            if os.getpid() not in self._managers:
                manager = self._managers[os.getpid()] = Manager(**self._options)
                manager._tracker.takes_every_model = True
                atexit.register(self._finish, os.getpid())
            return self._managers[os.getpid()]

    def tracker(self) -> Tracker | None:
        return None if (manager := self._manager()) is None else manager._tracker

    def pager(self) -> Lender | None:
        return None if (manager := self._manager()) is None else manager._pager

    def _finish(self, pid: int) -> None:
        if pid != os.getpid():
            return
        manager, rank = self._managers[pid], os.environ.get("RANK", self._rank)
        if self._report:
            report = manager.report()
            sys.stderr.write((report if rank is None else report.replace("\n", f", rank {rank}\n", 1)) + "\n")
        if self._timeline is not None:
            path = Path(self._timeline)
            manager.save_timeline(
                path.with_stem(f"{path.stem}-{rank}") if rank not in (None, 0, "0") else path
            )
