"""Hands out ranges of a file, and takes them back."""

import bisect


class Extents:
    """Best fit, with free neighbours joined, so that a steady workload stops growing the file."""

    def __init__(self) -> None:
        self.end = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            self.end += nbytes
            return self.end - nbytes
        size, start = self._by_size[index]
        self._remove(start)
        if size > nbytes:
            self._add(start + nbytes, size - nbytes)
        return start

    def give(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        if stop in self._size_at:
            stop += self._remove(stop)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if stop == self.end:
            self.end = start
        else:
            self._add(start, stop - start)

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self._by_size, (size, start))
        self._size_at[start] = size
        self._start_of[start + size] = start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_of[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size
