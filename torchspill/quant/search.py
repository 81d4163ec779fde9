"""Fits K-quant and IQ4 blocks by least squares. No rule is fixed for this, so the bytes differ from ggml's.

Each part gets a step and an offset of its own, from a search over how far its levels stretch. Those are
rounded to the block's small integers, and then the integers' neighbours are tried.

Values are laid out [part's values, parts, blocks], so that every sum runs across contiguous blocks.
"""

import itertools

import torch
from torch import Tensor

from torchspill.quant.blocks import Numbers
from torchspill.quant.formats import Format


def fit_by_search(blocks: Tensor, format: Format) -> Numbers:
    values = blocks.unflatten(1, (-1, format.part or format.block)).permute(2, 1, 0).contiguous()
    steps, depths = _search(values, format)
    if format.part is None:
        d = _as_stored(steps)
        return Numbers(_codes(values, d, format), d.t())
    low, high = format.scale_range
    d = _as_stored(_peak(steps) / (low or high))
    dmin = _as_stored(depths.amax(0) / high)
    nearest_scales, nearest_minimums = (steps * _inverse(d)).round(), (depths * _inverse(dmin)).round()

    best = _Best()
    for up, down in itertools.product((0, -1, 1), (0, -1, 1) if format.has_offset else (0,)):
        scales, minimums = (nearest_scales + up).clamp(low, high), (nearest_minimums + down).clamp(0, high)
        lifted, step = values + dmin * minimums, d * scales
        best.offer(_levels(lifted, step, format).mul_(step).sub_(lifted).square_().sum(0), scales, minimums)
    scales, minimums = best.choice
    codes = _codes(values + dmin * minimums, d * scales, format)
    if format.has_offset:
        return Numbers(codes, d[:, None], dmin[:, None], scales.t(), minimums.t())
    return Numbers(codes, d[:, None], None, scales.t())


class _Best:
    """For each part, the candidate with the least error so far."""

    error: Tensor | None = None
    choice: list[Tensor]

    def offer(self, error: Tensor, *choice: Tensor) -> None:
        if self.error is None:
            self.error, self.choice = error, list(choice)
            return
        better = error < self.error
        self.error = torch.where(better, error, self.error)
        self.choice = [torch.where(better, new, old) for new, old in zip(choice, self.choice, strict=True)]


def _search(values: Tensor, format: Format) -> list[Tensor]:
    """Each part's step, and how far below zero its lowest level lies."""
    count, total = len(values), values.sum(0)
    if format.has_offset:
        start = -values.amin(0).clamp(max=0)
        extent, levels = values.amax(0) + start, (1 << format.bits) - 1
    else:
        start, extent, levels = (
            torch.zeros_like(total),
            -_peak(values),
            -min(format.levels, default=-format.zero),
        )
    lifted, best = values + start, _Best()
    for stretch in _STRETCHES_OF_A_TABLE if format.levels else _STRETCHES[format.has_offset]:
        codes = _levels(lifted, extent / (levels + stretch), format)
        squares, products, sums = (codes * codes).sum(0), (codes * values).sum(0), codes.sum(0)
        depth = torch.zeros_like(total)
        if format.has_offset:
            spread = count * squares - sums * sums
            fitted = (sums * products - squares * total) * _inverse(spread)
            depth = torch.where(spread > 0, fitted, -total / count).clamp(min=0)
        step = (products + depth * sums) * _inverse(squares)
        # The squared error, less the values' own squares.
        best.offer(depth * (count * depth + 2 * total) - step * step * squares, step, depth)
    return best.choice


_STRETCHES = {
    True: (0.0, -0.6, -0.4, -0.2, 0.2, 0.4, 0.6, 0.8, 1.0),
    False: (0.0, -1.0, -0.8, -0.6, -0.45, -0.3, -0.15, 0.15, 0.3, 0.5, 0.7, 0.9),
}
# Its levels are not symmetric, so the last few turn it over.
_STRETCHES_OF_A_TABLE = (0.0, -20.0, -13.0, -6.0, 6.0, 13.0, -232.0, -240.0, -248.0)


def _nearest_in_table(ratios: Tensor, format: Format) -> Tensor:
    levels = ratios.new_tensor(format.levels)
    return torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2)


def _levels(lifted: Tensor, step: Tensor, format: Format) -> Tensor:
    """The nearest to each value, in steps."""
    ratios = lifted * _inverse(step)
    if format.levels:
        return ratios.new_tensor(format.levels).take(_nearest_in_table(ratios, format))
    return ratios.round_().clamp_(-format.zero, (1 << format.bits) - 1 - format.zero)


def _codes(lifted: Tensor, step: Tensor, format: Format) -> Tensor:
    """With a row for each block."""
    if format.levels:
        codes = _nearest_in_table(lifted * _inverse(step), format)
    else:
        codes = _levels(lifted, step, format) + format.zero
    return codes.permute(2, 1, 0).flatten(1)


def _peak(values: Tensor) -> Tensor:
    """The signed value of largest magnitude."""
    lowest, highest = values.amin(0), values.amax(0)
    return torch.where(highest >= -lowest, highest, lowest)


def _inverse(values: Tensor) -> Tensor:
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _as_stored(values: Tensor) -> Tensor:
    """In float16, but not rounded to zero, which would lose a block of small values."""
    rounded = values.half().float()
    return torch.where(rounded == 0, values.sign() * 2**-24, rounded)
