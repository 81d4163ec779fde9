"""Tensors that know their state and their tier, and the paged tensor that is built on them."""

from torchspill.memory.stateful.ledger import Ledger
from torchspill.memory.stateful.state import TensorState
from torchspill.memory.stateful.tensor import StatefulTensor

__all__ = ["Ledger", "StatefulTensor", "TensorState"]
