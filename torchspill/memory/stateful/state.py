"""The states of a StatefulTensor."""

from enum import Enum


class TensorState(Enum):
    """FREE has no payload. COMPUTE is in use and may not be evicted. The HOLD states may."""

    FREE = 0
    HOLD = 1
    HOLD_AFTER_FWD = 2
    HOLD_AFTER_BWD = 3
    COMPUTE = 4

    # The ledger hashes a state at every transition, and Enum's own hash is written in Python.
    __hash__ = object.__hash__
