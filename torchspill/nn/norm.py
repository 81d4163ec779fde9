"""RMSNorm on the fused kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchspill.errors import OperandError
from torchspill.ops import rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm``, with the same state dict, on ``ops.rms_norm``. Here ``eps`` defaults to 1e-5."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            expected = ", ".join(map(str, shape))
            raise OperandError(f"RMSNorm: x must have shape [..., {expected}], not {list(x.shape)}.")
        weight = x.new_ones(shape) if self.weight is None else self.weight
        # As in torch, None is the epsilon of the dtype that the work is done in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if len(shape) == 1:
            return rms_norm(x, weight, eps)
        return rms_norm(x.flatten(-len(shape)), weight.flatten(), eps).view(x.shape)
