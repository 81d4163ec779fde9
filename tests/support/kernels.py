"""Runs ops with walls around their memory, and says what they should give, in float64."""

import ctypes
import math
import mmap

import numpy as np
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
_GUARD_BYTES, _GUARD = 256, 0xA5


class Guards:
    """Allocates outputs between guard bytes. They start as NaN, so that what is not written shows."""

    def __init__(self):
        self.buffers = []

    def new_output(self, shape, dtype, device="cpu"):
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = torch.full((nbytes + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=device)
        buffer[_GUARD_BYTES:-_GUARD_BYTES] = 0xFF
        self.buffers.append(buffer)
        storage = buffer.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + nbytes]
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)

    def check(self):
        for buffer in self.buffers:
            assert (buffer[:_GUARD_BYTES] == _GUARD).all() and (buffer[-_GUARD_BYTES:] == _GUARD).all()


def at_a_cliff(tensor):
    """A copy whose last byte is followed by a page that kills the process if it is read."""
    if tensor is None or not tensor.numel():
        return None if tensor is None else tensor.detach()
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    return flat.view(tensor.shape).copy_(tensor).detach()


def strided(tensor):
    """The same values, not contiguous."""
    return None if tensor is None else torch.stack([tensor, tensor], dim=-1)[..., 1].detach()


LAYOUTS = [at_a_cliff, strided]


def assert_rounded(actual, exact, dtype, size=None):
    """``actual`` is ``exact`` rounded to ``dtype``, but for float32's error on terms of total ``size``."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    info, size = torch.finfo(dtype), exact.abs() if size is None else size
    allowed = 1e-6 * size + (exact.abs() + info.smallest_normal) * info.eps / 2
    assert ((actual.double() - exact).abs() <= allowed).all()


def half_away(values):
    return np.sign(values) * np.floor(np.abs(values.astype(np.float64)) + 0.5)


def quantized_by_numpy(weight, limit, group_size):
    """Unpacked codes [N, K], and scales [groups, N]."""
    rows = weight.float().numpy().T
    step = max(rows.shape[1], 1) if group_size == -1 else group_size
    codes, scales = np.zeros(rows.shape, np.int8), []
    for start in range(0, max(rows.shape[1], group_size == -1), step):
        group = rows[:, start : start + step]
        scales.append(scale := np.abs(group).max(1, initial=0) / np.float32(limit))
        ratios = np.divide(group, scale[:, None], out=np.zeros_like(group), where=scale[:, None] > 0)
        codes[:, start : start + step] = half_away(ratios).clip(-limit, limit)
    return torch.from_numpy(codes), torch.from_numpy(
        np.array(scales, np.float32).reshape(len(scales), len(rows))
    )


def packed(codes):
    nibbles = codes.numpy().view(np.uint8) & 15
    return torch.from_numpy((nibbles[0::2] | nibbles[1::2] << 4).view(np.int8))


def dense(codes, scales, group_size):
    """[N, K], from unpacked codes."""
    groups = torch.arange(codes.shape[1]) // (group_size if group_size > 0 else 1 << 40)
    return codes.double() * torch.atleast_2d(scales).double()[groups].t()


def random_codes(channels, columns, bits, group_size=-1):
    """Every code, the most negative too, and scales of either sign."""
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (channels, columns), dtype=torch.int8)
    shape = (channels,) if group_size == -1 else (-(-columns // group_size), channels)
    return codes, torch.randn(shape) / (1 << bits)


def llm_int8_input(x, threshold):
    """The input that LLM.int8 in effect multiplies by the dequantized weight."""
    rows = x.detach().float().numpy().reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
    above = np.abs(rows) > np.float32(threshold)
    ranges = np.where(above, 0, np.abs(rows)).max(1, keepdims=True, initial=0)
    codes = half_away(np.divide(127 * rows, ranges, out=np.zeros_like(rows), where=ranges > 0))
    return torch.from_numpy(np.where(above.any(0), rows, codes * ranges / 127).reshape(x.shape))


def rounded_to_int8(x):
    """The rows that ``activations("int8")`` in effect multiplies."""
    rows, result = x.detach().float().numpy(), np.zeros(x.shape)
    for start in range(0, rows.shape[1], 32):
        block = rows[:, start : start + 32]
        step = np.abs(block).max(1, keepdims=True) / np.float32(127)
        ratios = np.divide(block, step, out=np.zeros_like(block), where=step > 0)
        result[:, start : start + 32] = half_away(ratios) * step
    return torch.from_numpy(result)
