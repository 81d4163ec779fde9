"""Hands out ranges of a file, and takes them back."""

import bisect


class Extents:
    """Best fit, with free neighbours joined, so that a steady workload stops growing the file."""

    def __init__(self) -> None:
        self.end = 0
        self.free_bytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    @property
    def largest(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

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

    def take_scattered(self, nbytes: int) -> list[tuple[int, int]]:
        """Starts and sizes, from the gaps alone, and from as few as will do."""
        taken = []
        while nbytes:
            size = min(nbytes, self.largest)
            taken.append((self.take(size), size))
            nbytes -= size
        return taken

    def withdraw(self, start: int, nbytes: int) -> bool:
        """Takes this very range, if it is a gap."""
        return self._size_at.get(start) == nbytes and bool(self._remove(start))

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
        self.free_bytes += size
        self._start_of[start + size] = start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        self.free_bytes -= size
        del self._start_of[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size
