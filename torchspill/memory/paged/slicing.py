"""Cuts an elementwise op into slices that give the bits of the whole op.

A CPU kernel gives each thread one run of elements. A thread takes its run a vector at a time, and the few
elements left at its end one by one, with code that may round differently (no fused multiply-add, say). So
the slices must leave exactly the same elements to that scalar code, whatever the number of threads.
"""

from collections.abc import Iterator

from torchspill._sizes import ceil_div

# A kernel gives a thread no fewer elements than this (ATen's GRAIN_SIZE).
_GRAIN = 32768
# A multiple of the elements that any vector loop takes in one round.
_VECTOR_ROUND = 256


def slices(numel: int, longest: int, threads: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most ``longest`` elements (or one vector round and an element) that cover ``numel``."""
    run_length = ceil_div(numel, min(threads, ceil_div(numel, _GRAIN)))
    for run_start in range(0, numel, run_length):
        start, run_stop = run_start, min(run_start + run_length, numel)
        while start < run_stop:
            left = run_stop - start
            length = _slice_length(left, max(longest, _VECTOR_ROUND), threads)
            # Kernels take an operand of one element for a scalar, and do not round it to the result's dtype.
            if left - length == 1:
                shorter = length - _VECTOR_ROUND
                length = _slice_length(left, shorter, threads) if shorter else left
            yield start, start + length
            start += length


def _slice_length(left: int, longest: int, threads: int) -> int:
    """A slice that threads divide with nothing left over, or the end of the run, on a single thread."""
    if left <= min(longest, _GRAIN):
        return left
    length = min(left, longest)
    if length >= threads * _GRAIN:
        return length - length % (threads * _VECTOR_ROUND)
    return length - length % (_GRAIN if length >= _GRAIN else _VECTOR_ROUND)


def fused_slices(numel: int, longest: int) -> Iterator[tuple[int, int]]:
    """Fused optimizers give threads whole cache lines, so only the tensor's last elements are scalar."""
    length = max(longest - longest % _VECTOR_ROUND, _VECTOR_ROUND)
    for start in range(0, numel, length):
        yield start, min(start + length, numel)
