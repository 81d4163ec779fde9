"""What a kernel's result depends on besides its arguments, for ops that run earlier or later than called."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchspill import _gpu
from torchspill import _torch as private


class Circumstances(NamedTuple):
    threads: int
    flushes_denormals: bool
    dispatch_keys: Any
    # On another stream, the op might not find its scalar operands ready.
    stream: _gpu.Stream | None

    @classmethod
    def now(cls, device: torch.device = private.CPU) -> "Circumstances":
        stream = _gpu.current_stream(device) if _gpu.is_gpu(device) else None
        return cls(torch.get_num_threads(), _flushes_denormals(), private.dispatch_keys(), stream)

    def rounds_like(self, other: "Circumstances") -> bool:
        return (
            self.threads == other.threads
            and self.flushes_denormals == other.flushes_denormals
            and self.stream == other.stream
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Also hides ops from the modes, autocast and transforms of whatever is running now."""
        current = self.now()
        self._apply_over(current)
        is_current = self.stream is None or self.stream is _gpu.current_stream(self.stream.device)
        stream = contextlib.nullcontext() if is_current else _gpu.on_stream(self.stream)
        try:
            with private.with_dispatch_keys(self.dispatch_keys), private.without_torch_function(), stream:
                yield
        finally:
            current._apply_over(self)

    def _apply_over(self, other: "Circumstances") -> None:
        if self.threads != other.threads:
            torch.set_num_threads(self.threads)
        if self.flushes_denormals != other.flushes_denormals:
            torch.set_flush_denormal(self.flushes_denormals)


def _flushes_denormals() -> bool:
    """torch has no getter, but the setting is the CPU's, so Python's floats show it."""
    return sys.float_info.min / 2 == 0
