"""How much memory the machine, or the container, has to give."""

from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# (folder under the root, limit, usage, the entry of memory.stat for cache that can be dropped)
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_host_bytes() -> int:
    """What the machine has free, or the container, if that is less."""
    try:
        memberships = Path("/proc/self/cgroup").read_text()
    except OSError:
        memberships = ""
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
        subfolder, limit_file, usage_file, cache_key = _CGROUP_V1 if controllers else _CGROUP_V2
        relative = Path(group.lstrip("/"))
        for folder in (root / subfolder / path for path in (relative, *relative.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group in this namespace, or a limit of "max".
                continue
            headrooms.append(max(limit - usage + int(stat.get(cache_key, 0)), 0))
    return headrooms
