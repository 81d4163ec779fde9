"""How much memory the machine, or the container, has to give."""

from pathlib import Path
from typing import NamedTuple

_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    subfolder: str
    limits: tuple[str, ...]
    usage: str
    # Entries of memory.stat that the kernel frees before it kills, as MemAvailable counts them. "file" and
    # "cache" would add tmpfs, shared memory and locked pages, which are on other lists than these.
    reclaimable: tuple[str, ...]


# Past memory.high a process is not killed, but it is throttled almost to a stop.
_V2 = _Version(
    "", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
)
_V1 = _Version(
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_host_bytes() -> int:
    """What the machine has free, or the container, if that is less."""
    memberships = _text(Path("/proc/self/cgroup"))
    return min([_machine_bytes("MemAvailable"), *cgroup_headrooms(memberships, _CGROUP_ROOT)])


def total_host_bytes() -> int:
    return _machine_bytes("MemTotal")


def _machine_bytes(name: str) -> int:
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(sizes[f"{name}:"]) * 1024


def cgroup_headrooms(memberships: str, root: Path) -> list[int]:
    """What each memory limit on this process leaves free. Limits on enclosing groups bind too."""
    headrooms = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        relative = Path(group.lstrip("/"))
        for path in (relative, *relative.parents):
            if (headroom := _headroom(root / version.subfolder / path, version)) is not None:
                headrooms.append(headroom)
    return headrooms


def _headroom(folder: Path, version: _Version) -> int | None:
    """None if the group has no limit, or is not in this namespace."""
    stat = dict(line.partition(" ")[::2] for line in _text(folder / "memory.stat").splitlines())
    # Version 1 also gives the least limit of the enclosing groups, which a container cannot see.
    texts = [*(_text(folder / name) for name in version.limits), stat.get("hierarchical_memory_limit", "")]
    limits, usage = [int(text) for text in texts if text.isdecimal()], _text(folder / version.usage)
    if not limits or not usage.isdecimal():
        return None
    held = int(usage) - sum(int(stat.get(key, 0)) for key in version.reclaimable)
    return max(min(limits) - max(held, 0), 0)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
