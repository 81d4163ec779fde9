"""The calls into the C library that Python's own modules lack."""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_WIPEONFORK = 18
MADV_KEEPONFORK = 19
MADV_PAGEOUT = 21

_MREMAP_MAYMOVE, _MREMAP_FIXED, _MREMAP_DONTUNMAP = 1, 2, 4
_MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def library() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.mremap.argtypes, libc.mremap.restype = [pointer, size, size, integer, pointer], pointer
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, integer]
    libc.memmove.argtypes = libc.memcmp.argtypes = [pointer, pointer, size]
    return libc


@functools.cache
def quick_library() -> ctypes.PyDLL:
    """For calls that return at once. They keep the interpreter's lock, which costs more to get back."""
    libc = ctypes.PyDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_void_p
    libc.memmove.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    return libc


def map_memory(nbytes: int, protection: int, flags: int, at: int = 0, fd: int = -1, offset: int = 0) -> int:
    """Unlike ``mmap.mmap``, this can choose the address, and does not hold a descriptor for each map."""
    address: int = library().mmap(at, nbytes, protection, flags, fd, offset)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return address


def move_pages(source: int, target: int, nbytes: int) -> bool:
    """Without copying them. The source then reads as zeros. After a failure, the target may be unmapped."""
    flags = _MREMAP_MAYMOVE | _MREMAP_FIXED | _MREMAP_DONTUNMAP
    return bool(library().mremap(source, nbytes, nbytes, flags, target) == target)


def advise(address: int, nbytes: int, advice: int) -> None:
    """A kernel that does not know the advice ignores it."""
    library().madvise(address, nbytes, advice)


class Mapping(NamedTuple):
    """``inode`` is 0 unless it shows a file, from ``offset``."""

    start: int
    stop: int
    is_shared: bool
    offset: int
    inode: int


def mappings() -> Iterator[Mapping]:
    """This process's, by address."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _, inode = line.split(maxsplit=5)[:5]
            start, _, stop = span.partition(b"-")
            yield Mapping(
                int(start, 16), int(stop, 16), permissions.endswith(b"s"), int(offset, 16), int(inode)
            )


def mapping_at(address: int) -> tuple[bool, bool]:
    """Whether the memory at an address is (shared with a file or a process, read from a file)."""
    return next(((m.is_shared, m.inode != 0) for m in mappings() if address < m.stop), (False, False))


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def buffer_at(address: int, nbytes: int) -> memoryview:
    """The caller keeps the memory alive."""
    return memoryview((ctypes.c_ubyte * 0x7FFF_FFFF_FFFF).from_address(address)).cast("B")[:nbytes]


def resident_bytes() -> tuple[int, int]:
    """This process's RSS as (anonymous, file-backed). Cheap enough to call between ops."""
    fd = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, file_backed, _ = os.read(fd, 256).split(maxsplit=3)
    finally:
        os.close(fd)
    return (int(resident) - int(file_backed)) * PAGE, int(file_backed) * PAGE


def shared_memory_bytes() -> int:
    """The part of the file-backed RSS that has no file on a disk."""
    return _status(b"RssShmem:")


def peak_resident_bytes() -> int:
    """Unlike ``getrusage``'s, it does not begin at the parent's."""
    return _status(b"VmHWM:")


def _status(field: bytes) -> int:
    with open("/proc/self/status", "rb", buffering=0) as status:
        after = status.read().partition(field)[2]
    return int(after.split(maxsplit=1)[0]) * 1024 if after else 0
