"""What the eviction containers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import torch

from torchspill import _gpu
from torchspill.memory.stateful import StatefulTensor, TensorState


class BaseSTContainer(ABC):
    """Chooses what to evict from ``device``: by default CUDA if there is one, else the CPU.

    ``compute_step_dict`` maps each tensor to the ascending steps, out of ``total_step``, that use it.
    A tensor has at most one entry: pushing it again replaces the older one.
    """

    def __init__(
        self,
        compute_step_dict: Mapping[StatefulTensor, Sequence[int]],
        total_step: int,
        device: torch.device | str | int | None = None,
    ) -> None:
        if device is None:
            device = "cuda" if _gpu.is_available() else "cpu"
        self.compute_step_dict = compute_step_dict
        self.total_step = total_step
        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        self._tier = self.device.type
        self._clear()

    def create(self, tensors: Iterable[StatefulTensor]) -> None:
        """Starts anew, as if each tensor were pushed at step -1."""
        self._clear()
        for tensor in tensors:
            self.push(tensor, -1)

    def pop(self) -> StatefulTensor | None:
        """The next victim, not yet moved. Entries that cannot be evicted are dropped on the way."""
        while len(self):
            tensor = self._take()
            if tensor.state not in (TensorState.COMPUTE, TensorState.FREE) and self._is_on_device(tensor):
                return tensor
        return None

    def empty(self) -> bool:
        return len(self) == 0

    def _is_on_device(self, tensor: StatefulTensor) -> bool:
        if tensor.tier != self._tier:
            return False
        return self.device.index is None or tensor.tier == "cpu" or tensor.device == self.device

    @abstractmethod
    def push(self, tensor: StatefulTensor, cur_step: int) -> None:
        """Enters a tensor that was last used at ``cur_step``."""

    @abstractmethod
    def discard(self, tensor: StatefulTensor) -> None:
        """Removes the tensor's entry, if it has one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _take(self) -> StatefulTensor: ...
