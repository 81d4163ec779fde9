"""How much host memory a manager may keep, beside what the process holds that is not managed."""

import dataclasses
from collections.abc import Callable

from torchspill.memory.options import Options
from torchspill.memory.pager.allocator import Allocator


class HostRoom:
    def __init__(self, options: Options, allocator: Allocator) -> None:
        self._options = options
        self._allocator = allocator
        self._room = options.host_room(on_gpu=options.gpu is not None)

    @property
    def limit(self) -> int:
        return self._options.policy.kept_bytes(self._room)

    def note_gpu(self) -> None:
        """A budget that names no tier is the GPU's from now on."""
        self._room = dataclasses.replace(self._room, budget=self._options.host_room(on_gpu=True).budget)

    def measure_unmanaged(self, managed_bytes: int, running: Callable[[], int | None]) -> bool:
        """Whether the limit may have changed."""
        if risen := self._allocator.check(managed_bytes, running):
            self._room = dataclasses.replace(self._room, peak_unmanaged=self._allocator.peak_unreclaimable)
        return risen
