"""A quantized weight as the ops take it: codes, and a scale for each group of K in each channel."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from torchspill.errors import GroupSizeError, OperandError
from torchspill.ops import native
from torchspill.ops.operands import check_device, check_dtype

_INTEGERS = (int, numbers.Integral, torch.SymInt)


class QuantizedLinearBuilder(native.KernelBuilder):
    NAME = "quantized_linear"
    SOURCES = ("cpu/weight_only.cpp", "cpu/llm_int8.cpp", "cpu/quantize.cpp")


def check_group_size(op: str, group_size: object) -> None:
    if not isinstance(group_size, _INTEGERS) or group_size not in (-1, 64, 128):
        raise GroupSizeError(f"{op}: group_size must be -1, 64 or 128, not {group_size!r}.")


def group_count(columns: int, group_size: int) -> int:
    return 1 if group_size == -1 else (columns + group_size - 1) // group_size


class Codes(NamedTuple):
    """``codes`` is [N, K], or [N / 2, K] if ``packed``. ``scales`` is [N] or [groups, N]."""

    codes: Tensor
    scales: Tensor
    group_size: int
    packed: bool

    @classmethod
    def checked(cls, op: str, codes: Tensor, scales: Tensor, int4: bool, group_size: int) -> "Codes":
        check_group_size(op, group_size)
        check_dtype(op, "the quantized weight", codes.dtype, (torch.int8,))
        check_dtype(op, "the scale", scales.dtype)
        check_device(op, "the scale", scales, codes)
        if codes.dim() != 2:
            raise OperandError(f"{op}: the quantized weight must have shape [N, K], not {list(codes.shape)}.")
        groups = group_count(codes.shape[1], group_size)
        if scales.dim() not in (1, 2) or (scales.shape[0] if scales.dim() == 2 else 1) != groups:
            raise OperandError(
                f"{op}: with K = {codes.shape[1]} and group_size={group_size}, the scale must have shape "
                f"{'[N]' if groups == 1 else f'[{groups}, N]'}, not {list(scales.shape)}."
            )
        channels = scales.shape[-1]
        packed = bool(codes.shape[0] != channels)
        if packed and not (int4 and 2 * codes.shape[0] == channels):
            raise OperandError(
                f"{op}: the scale has N = {channels} channels, so the quantized weight must have shape "
                f"[{channels}, K]{', or [N / 2, K] if packed' if int4 else ''}, not {list(codes.shape)}."
            )
        return cls(codes, scales, group_size, packed)

    @property
    def channels(self) -> int:
        return self.scales.shape[-1]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels, self.columns

    def for_kernel(self) -> tuple[Tensor, Tensor, int, int, int, bool]:
        group = self.columns if self.group_size == -1 else self.group_size
        sizes = self.channels, self.columns, group
        return self.codes.contiguous(), native.as_floats(self.scales), *sizes, self.packed

    def dense(self, channels: slice) -> Tensor:
        """One of the ``tiles``, in float32."""
        if self.packed:
            pairs = self.codes[channels.start // 2 : channels.stop // 2]
            codes = torch.stack(split_nibbles(pairs), dim=1).flatten(0, 1)
        else:
            codes = self.codes[channels]
        scales = torch.atleast_2d(self.scales)[:, channels].float().t()
        if self.group_size != -1:
            scales = scales.repeat_interleave(self.group_size, dim=1)[:, : self.columns]
        return codes * scales


def split_nibbles(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of the even channels, and of the odd ones."""
    return ((pairs & 15) ^ 8) - 8, pairs >> 4


def round_half_away(values: Tensor, limit: int) -> Tensor:
    """NaN gives 0."""
    values = values.nan_to_num(0.0).clamp(-limit, limit)
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def refuse_scale_gradient(op: str) -> None:
    raise OperandError(f"{op} gives no gradient to the scale, which requires one. Pass scale.detach().")
