"""The interface of a tier."""

from abc import ABC, abstractmethod


class Region(ABC):
    """A range of one tier. Offsets and sizes are multiples of the page size.

    The range is given back when the last reference to the region goes, so a transfer that holds its
    regions can never touch bytes that belong to someone else.
    """

    nbytes: int

    @abstractmethod
    def commit(self, offset: int, nbytes: int) -> None:
        """Charges a part to the tier, before it is filled."""

    @abstractmethod
    def release(self, offset: int, nbytes: int) -> None:
        """Drops the contents of a committed part, and refunds it."""

    @abstractmethod
    def write(self, offset: int, source: memoryview) -> None:
        """Copies from host memory, through which all tiers exchange bytes. May run on any thread."""

    @abstractmethod
    def read(self, offset: int, target: memoryview) -> None:
        """Copies to host memory. May run on any thread."""


class Tier(ABC):
    """One kind of storage, and the count of what it holds."""

    name: str

    def __init__(self) -> None:
        self.used_bytes = 0
        self.peak_bytes = 0

    @abstractmethod
    def reserve(self, nbytes: int) -> Region:
        """A region with nothing committed."""

    @abstractmethod
    def close(self) -> None:
        """Gives back whatever the tier holds for later use."""

    def charge(self, nbytes: int) -> None:
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
