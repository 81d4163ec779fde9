"""The manager, and the parts that it is made of."""

from torchspill.memory.containers import BaseSTContainer, HeapSTContainer, QueueSTContainer
from torchspill.memory.manager import Manager, manage
from torchspill.memory.report.stats import Stats
from torchspill.memory.stateful import Ledger, StatefulTensor, TensorState

__all__ = [
    "BaseSTContainer",
    "HeapSTContainer",
    "Ledger",
    "Manager",
    "QueueSTContainer",
    "StatefulTensor",
    "Stats",
    "TensorState",
    "manage",
]
