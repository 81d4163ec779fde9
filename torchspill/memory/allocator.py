"""Keeps the memory that is not managed (what the running layer allocates) from piling up in malloc."""

import time

from torchspill import _libc
from torchspill._sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * MIB
_GROWTH_BEFORE_TRIM = 32 * MIB
_SECONDS_BETWEEN_CHECKS = 0.002


class Allocator:
    """Measures the process's unmanaged memory and, if ``tune``, makes glibc give back what is free."""

    def __init__(self, tune: bool) -> None:
        self._libc = _libc.library()
        self._tune = tune and hasattr(self._libc, "malloc_trim")
        self._next_check = 0.0
        self._needed = 0
        self.peak_unmanaged = 0
        self.trims = 0
        if self._tune:
            self._libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def check(self, managed_bytes: int) -> bool:
        """Returns whether the peak has risen."""
        now = time.monotonic()
        if now < self._next_check:
            return False
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        anonymous, file_backed = _libc.resident_bytes()
        if self._tune and anonymous - managed_bytes > self._needed + _GROWTH_BEFORE_TRIM:
            self.trim()
            self._needed = max(self._needed, _libc.resident_bytes()[0] - managed_bytes)
        unmanaged = anonymous + file_backed - managed_bytes
        risen = unmanaged > self.peak_unmanaged
        self.peak_unmanaged = max(self.peak_unmanaged, unmanaged)
        return risen

    def trim(self) -> None:
        if self._tune:
            self.trims += 1
            self._libc.malloc_trim(0)

    def restart(self) -> None:
        """After much has been adopted, earlier readings say nothing about what is still unmanaged."""
        self.trim()
        self._needed = self.peak_unmanaged = 0
