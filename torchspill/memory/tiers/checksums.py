"""Notices bytes that come back from the disk changed."""

from collections.abc import Iterable

import xxhash


class ChangedBytesError(Exception):
    """Whoever knows which tensor they were turns it into a SpillError."""


def checksum_of(buffers: Iterable[memoryview]) -> int:
    # Unlike the one-shot functions, update() gives up the GIL in every version.
    hasher = xxhash.xxh3_64()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.intdigest()
