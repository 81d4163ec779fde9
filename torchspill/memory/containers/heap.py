"""Evicts what is needed farthest ahead."""

import bisect
import heapq
import itertools

from torchspill.memory.containers.base import BaseSTContainer
from torchspill.memory.stateful import StatefulTensor


class HeapSTContainer(BaseSTContainer):
    """Pops the tensor whose next use is latest; among equals, the one pushed first."""

    _heap: list[tuple[int, int]]  # (minus the next use, ticket)

    def push(self, tensor: StatefulTensor, cur_step: int) -> None:
        steps = self.compute_step_dict.get(tensor, ())
        later = bisect.bisect_right(steps, cur_step)
        next_use = steps[later] if later < len(steps) else self.total_step
        self.discard(tensor)
        ticket = next(self._tickets)
        self._ticket_of[tensor] = ticket
        self._holder_of[ticket] = tensor
        heapq.heappush(self._heap, (-next_use, ticket))

    def discard(self, tensor: StatefulTensor) -> None:
        if tensor not in self._ticket_of:
            return
        del self._holder_of[self._ticket_of.pop(tensor)]
        # A void ticket stays in the heap until it surfaces, or until most tickets are void.
        if len(self._heap) > 2 * len(self._ticket_of):
            self._heap = [entry for entry in self._heap if entry[1] in self._holder_of]
            heapq.heapify(self._heap)

    def __len__(self) -> int:
        return len(self._ticket_of)

    def _clear(self) -> None:
        self._heap = []
        self._tickets = itertools.count()
        self._ticket_of: dict[StatefulTensor, int] = {}
        self._holder_of: dict[int, StatefulTensor] = {}

    def _take(self) -> StatefulTensor:
        while (tensor := self._holder_of.pop(heapq.heappop(self._heap)[1], None)) is None:
            pass
        del self._ticket_of[tensor]
        return tensor
