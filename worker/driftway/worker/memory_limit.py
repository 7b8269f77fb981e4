"""What the operating system says about memory: this process's limit, and its current use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES


def container_limit(root: Path = _ROOT) -> int | None:
    """Return the lowest memory limit of this process's cgroup and its ancestors, if one has any."""
    limits = []
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # cgroup v2 writes "no limit" as `max`.
            limits.append(int(file.read_text()))
    # cgroup v1 writes "no limit" as a huge number.
    return min((limit for limit in limits if 0 < limit < 2**62), default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, names = root / "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A container may see its own cgroup at the top of the mount, whatever its path says.
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / level / name for level in (group, *group.parents) for name in names)


def resident_bytes() -> int | None:
    """Return this process's resident memory, or None on a system that has no /proc."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * _PAGE_BYTES
    except OSError:
        return None
