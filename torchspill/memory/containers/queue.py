"""Evicts in order of arrival."""

from collections import OrderedDict

from torchspill.memory.containers.base import BaseSTContainer
from torchspill.memory.stateful import StatefulTensor


class QueueSTContainer(BaseSTContainer):
    """Pops the tensor that was pushed longest ago."""

    def push(self, tensor: StatefulTensor, cur_step: int) -> None:
        self._entries[tensor] = None
        self._entries.move_to_end(tensor)

    def discard(self, tensor: StatefulTensor) -> None:
        self._entries.pop(tensor, None)

    def __len__(self) -> int:
        return len(self._entries)

    def _clear(self) -> None:
        self._entries: OrderedDict[StatefulTensor, None] = OrderedDict()

    def _take(self) -> StatefulTensor:
        return self._entries.popitem(last=False)[0]
