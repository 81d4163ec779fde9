"""Lays numbers out as a format's blocks, and reads them back. Every tensor here has a row for each block."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchspill._optional import require
from torchspill.errors import FormatError
from torchspill.quant.formats import Format


class Numbers(NamedTuple):
    """See formats.py. ``codes`` include the format's zero. ``base`` is ``m`` or ``dmin``."""

    codes: Tensor
    d: Tensor
    base: Tensor | None = None
    scales: Tensor | None = None
    minimums: Tensor | None = None


def _split(data: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return ((data.unflatten(1, (-1, 1, run)) >> shifts) & ((1 << bits) - 1)).flatten(1)


def _join(codes: Tensor, bits: int, run: int) -> Tensor:
    runs = (codes & ((1 << bits) - 1)).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    joined = runs[0]
    for index in range(1, len(runs)):
        joined = joined | (runs[index] << (index * bits))
    return joined.flatten(1)


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Copied, because a field need not be aligned."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _fields(blocks: Tensor, format: Format) -> dict[str, Tensor]:
    return dict(zip(format.fields, blocks.split(list(format.fields.values()), dim=1), strict=True))


def _read_floats(fields: dict[str, Tensor]) -> list[Tensor]:
    """``d``, and then ``m`` or ``dmin`` if there is one."""
    if "exponent" in fields:
        exponents = fields["exponent"].int()
        return [torch.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23).view(torch.float32)]
    present = [fields[name] for name in ("d", "m", "dmin") if name in fields]
    return [_as(data, torch.float16 if data.shape[1] == 2 else torch.float32).float() for data in present]


def _read_scales(data: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    if format.name == "Q2_K":
        return data & 15, data >> 4
    if format.name == "Q3_K":
        return (_split(data[:, :8], 4, 8) | (_split(data[:, 8:], 2, 4) << 4)).to(torch.int8) - 32, None
    if format.name == "Q6_K":
        return data.view(torch.int8), None
    if format.name == "IQ4_XS":
        return (_split(data[:, 2:], 4, 1) | (_split(data[:, :2], 2, 1) << 4)).to(torch.int8) - 32, None
    # The last four of each have their top bits in the bytes of the first four.
    first, last = data[:, :8], _split(data[:, 8:], 4, 4)
    both = torch.cat([(first & 63).view(-1, 2, 4), (last | (first >> 6 << 4)).view(-1, 2, 4)], dim=2)
    return both[:, 0], both[:, 1]


def _write_scales(scales: Tensor, minimums: Tensor | None, format: Format) -> Tensor:
    if format.name == "Q6_K":
        return scales.to(torch.int8).view(torch.uint8)
    if minimums is None:
        shifted = (scales + 32).to(torch.uint8)
        if format.name == "IQ4_XS":
            return torch.cat([_join(shifted >> 4, 2, 1), _join(shifted, 4, 1)], dim=1)
        return torch.cat([_join(shifted, 4, 8), _join(shifted >> 4, 2, 4)], dim=1)
    both = torch.stack([scales, minimums], dim=1).to(torch.uint8)
    if format.name == "Q2_K":
        return both[:, 0] | (both[:, 1] << 4)
    first, last = both[:, :, :4].flatten(1), both[:, :, 4:].flatten(1)
    return torch.cat([first | (last >> 4 << 6), _join(last, 4, 4)], dim=1)


def write_blocks(numbers: Numbers, format: Format) -> Tensor:
    codes = numbers.codes.to(torch.int8).view(torch.uint8)
    fields, shift = {"d": numbers.d.half() if format.fields.get("d") == 2 else numbers.d}, 0
    if "exponent" in format.fields:
        fields["exponent"] = (numbers.d.frexp().exponent + 127).to(torch.uint8)
    for plane in format.planes:
        fields[plane.field] = _join(codes >> shift, plane.bits, plane.run)
        shift += plane.bits
    if numbers.base is not None:
        fields["m"] = fields["dmin"] = numbers.base.half()
    if numbers.scales is not None:
        fields["scales"] = _write_scales(numbers.scales, numbers.minimums, format)
    if "s" in format.fields:
        fields["s"] = (numbers.d * numbers.codes.sum(1, keepdim=True)).half()
    if "sums" in format.fields:
        fields["sums"] = numbers.codes.unflatten(1, (-1, 16)).sum(2).to(torch.int16)
    return torch.cat([_as(fields[name], torch.uint8) for name in format.fields], dim=1)


def decode(blocks: Tensor, format: Format) -> Tensor:
    """To float32."""
    if format.dtype is not None:
        return _as(blocks, format.dtype).float()
    if format.is_foreign:
        return _decode_foreign(blocks, format)
    fields = _fields(blocks, format)
    first, *others = format.planes
    codes = _split(fields[first.field], first.bits, first.run)
    for plane in others:
        codes = codes | (_split(fields[plane.field], plane.bits, plane.run) << first.bits)
    if format.levels:
        values = torch.tensor(format.levels, dtype=torch.float32, device=codes.device)[codes.int()]
    else:
        values = (codes.view(torch.int8) - format.zero).float()
    d, *base = _read_floats(fields)
    if format.part is None:
        return d * values + base[0] if base else d * values
    scales, minimums = _read_scales(fields["scales"], format)
    values = (d * scales)[:, :, None] * values.unflatten(1, (-1, format.part))
    return (values if minimums is None else values - (base[0] * minimums)[:, :, None]).flatten(1)


def _decode_foreign(blocks: Tensor, format: Format) -> Tensor:
    gguf = require("gguf", f"Decoding {format.name}")
    try:
        values = gguf.dequantize(
            blocks.cpu().reshape(1, -1).numpy(), gguf.GGMLQuantizationType(format.ggml_id)
        )
    except NotImplementedError as error:
        raise FormatError(
            f"Neither torchspill nor the gguf package can decode {format.name}. Use a file in another format."
        ) from error
    return torch.tensor(values, device=blocks.device).view(-1, format.block)


def are_finite(blocks: Tensor, format: Format) -> bool:
    """Reads only the floats in a block, where it knows them."""
    floats = _read_floats(_fields(blocks, format)) if format.planes else [decode(blocks, format)]
    return all(bool((each * max(format.levels, default=1)).isfinite().all()) for each in floats)
