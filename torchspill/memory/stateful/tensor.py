"""A tensor with a state and a tier."""

import functools
import os

import torch
from torch import Tensor

from torchspill import _libc
from torchspill import _torch as private
from torchspill._sizes import round_up
from torchspill.errors import StateError
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.ledger import Ledger
from torchspill.memory.stateful.state import TensorState
from torchspill.memory.tiers.disk import DiskTier
from torchspill.memory.tiers.window import Window

Where = torch.device | str | int


class StatefulTensor:
    """Wraps ``tensor`` without a copy. The tensor is None exactly when the state is FREE.

    Any state but FREE may become any other; only ``payload_reset`` and ``payload_relay`` leave FREE.
    Its bytes are counted in ``ledger``, if one is given.
    """

    # Class-level, so that __del__ works after a refused __init__.
    _state = TensorState.FREE
    _tier: str | None = None
    _nbytes = 0
    _ledger: Ledger | None = None

    def __init__(
        self, tensor: Tensor | None, state: TensorState = TensorState.HOLD, *, ledger: Ledger | None = None
    ) -> None:
        _check_state(state)
        if (tensor is None) != (state is TensorState.FREE):
            given = "None" if tensor is None else "a tensor"
            raise StateError(f"The tensor must be None exactly when FREE, but got {given} and {state.name}.")
        self._ledger = ledger
        self._payload: Tensor | None = None
        if tensor is not None:
            self._hold(tensor, state)

    def __del__(self) -> None:
        self._enter(TensorState.FREE, None, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._state.name}, {self._nbytes} bytes, tier={self._tier!r})"

    @property
    def state(self) -> TensorState:
        return self._state

    @property
    def payload(self) -> Tensor | None:
        """None when FREE. On disk it is a CPU tensor that reads and writes its file."""
        return self._payload

    @property
    def payload_size(self) -> int:
        """In bytes."""
        return self._nbytes

    @property
    def tier(self) -> str | None:
        """Where the bytes are: "cuda", "cpu" or "disk". None when FREE."""
        return self._tier

    @property
    def device(self) -> torch.device:
        return self._required_payload("device").device

    @property
    def dtype(self) -> torch.dtype:
        return self._required_payload("dtype").dtype

    @property
    def shape(self) -> torch.Size:
        return self._required_payload("shape").shape

    def data_ptr(self) -> int:
        """The payload's address, or 0 when FREE."""
        return 0 if self.is_null() else self._required_payload("data_ptr").data_ptr()

    def is_null(self) -> bool:
        return self._state is TensorState.FREE

    def set_null(self) -> None:
        self._payload = None
        self._enter(TensorState.FREE, None, 0)

    def trans_state(self, state: TensorState) -> None:
        """Entering FREE drops the payload."""
        _check_state(state)
        if state is TensorState.FREE:
            self.set_null()
        elif self._state is TensorState.FREE:
            raise StateError(
                f"A FREE tensor cannot become {state.name}: give it a payload with payload_reset."
            )
        else:
            self._enter(state, self._tier, self._nbytes)

    def move_to(self, where: Where) -> None:
        """Moves to a device, a CUDA index or "disk", keeping the state and the values."""
        payload = self._required_payload("move_to")
        if isinstance(where, str) and where == "disk":
            if self._tier != "disk":
                self._hold(_copy_on_disk(payload), self._state, "disk")
            return
        device = torch.device("cuda", where) if isinstance(where, int) else torch.device(where)
        if device.type == "meta":
            raise StateError("The meta device cannot keep the values. To drop them, call set_null().")
        if self._tier == "disk":
            _check_file(payload)
        with torch.no_grad():
            moved = payload.to(device, copy=self._tier == "disk")
        if moved is not payload:
            self._hold(moved.requires_grad_(payload.requires_grad), self._state)

    def payload_copy(self, tensor: Tensor) -> None:
        """Copies in the values of a tensor with as many elements."""
        payload = self._required_payload("payload_copy")
        if tensor.numel() != payload.numel():
            raise StateError(f"Cannot copy {tensor.numel()} elements into a payload of {payload.numel()}.")
        with torch.no_grad():
            payload.copy_(tensor.reshape(payload.shape))

    def payload_reset(self, tensor: Tensor) -> None:
        """Adopts a new payload, without a copy. FREE becomes HOLD."""
        self._hold(tensor, TensorState.HOLD if self.is_null() else self._state)

    def payload_relay(self, other: "StatefulTensor") -> None:
        """Takes the payload of ``other``, and leaves that FREE. FREE becomes HOLD."""
        payload = other._required_payload("payload_relay")
        if other is not self:
            tier = other.tier
            other.set_null()
            self._hold(payload, TensorState.HOLD if self.is_null() else self._state, tier)

    def _required_payload(self, purpose: str) -> Tensor:
        payload = self.payload
        if payload is None:
            raise StateError(f"{purpose} needs a payload, and the tensor is FREE: call payload_reset first.")
        return payload

    def _hold(self, tensor: Tensor, state: TensorState, tier: str | None = None) -> None:
        if not isinstance(tensor, Tensor):
            raise StateError(f"A payload must be a tensor, not {type(tensor).__name__}. set_null() drops it.")
        self._payload = tensor
        self._enter(state, tier or tensor.device.type, tensor.numel() * tensor.element_size())

    def _enter(self, state: TensorState, tier: str | None, nbytes: int) -> None:
        """Every change goes through here, which keeps the ledger right."""
        if self._ledger is not None:
            self._ledger.move((self._tier, self._state), self._nbytes, (tier, state), nbytes)
        self._state, self._tier, self._nbytes = state, tier, nbytes


def _check_state(state: object) -> None:
    if not isinstance(state, TensorState):
        raise StateError(f"A state must be a TensorState, not {state!r}.")


@functools.cache
def _disk_of_process(pid: int) -> DiskTier:
    """For tensors with no manager. A forked child must not hand out its parent's extents."""
    return DiskTier()


def _copy_on_disk(tensor: Tensor) -> Tensor:
    source = tensor.detach().cpu().resolve_conj().resolve_neg()
    if source.layout is not torch.strided or source.is_quantized:
        raise StateError("Only a dense tensor can move to disk: call to_dense() or dequantize() first.")
    if not (private.is_ordinary(source) and Layout.of(source).is_dense()):
        source = torch.empty(source.shape, dtype=source.dtype, device=private.CPU).copy_(source)
    region = _disk_of_process(os.getpid()).reserve(round_up(max(source.nbytes, 1), _libc.PAGE))
    region.write_unaligned(0, _libc.buffer_at(source.data_ptr(), source.nbytes))
    window = Window(region.nbytes)
    window.show(region)
    storage = private.storage_at(window.address, source.nbytes, window)
    return Layout.of(source)._replace(offset=0).over(storage).requires_grad_(tensor.requires_grad)


def _check_file(payload: Tensor) -> None:
    payload.untyped_storage().owner.region.file.check_length()  # type: ignore[attr-defined]
