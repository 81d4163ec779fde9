"""The quantizable linear layer."""

import torch

from torchspill.nn.module import Module


class Linear(Module, torch.nn.Linear):
    """A frozen linear layer, whose weight may be quantized. ``trainable=True`` gives it parameters.

    Otherwise the weight and the bias are buffers. A quantized weight is always frozen.
    """

    _quantizable_buffers = frozenset({"weight"})  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        for name in () if trainable else ("weight", "bias"):
            parameter = self._parameters.pop(name)
            self.register_buffer(name, None if parameter is None else parameter.data)

    def extra_repr(self) -> str:
        format = f", {self.weight.format}" if hasattr(self.weight, "qdata") else ""  # type: ignore[attr-defined]
        return f"{super().extra_repr()}, {'trainable' if self.weight.requires_grad else 'frozen'}{format}"
