"""How much CPU and memory this process may use, inside a container or not."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath

from feedline._system.errors import is_out_of_descriptors, with_descriptor_advice

_ROOT = Path("/")

# A cgroup's limit, its usage, and the lines of memory.stat that count its page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file", "active_file"),
    ("memory.high", "memory.current", "inactive_file", "active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "total_active_file"),
)
_ROW = re.compile(r"^(\w+):?[ \t]+(\d+)", re.MULTILINE)
_USUALLY_WRITTEN_KB = 4096  # What a forked worker with a trivial dataset writes to, on Linux.
_UNLIMITED = 1 << 60  # cgroup v1 writes "no limit" as a number near 2**63.


def cpu_budget(root: Path = _ROOT) -> float:
    """Cores that this process may keep busy: its affinity, or a cgroup quota if that is less."""
    return min(affinity(), cpu_quota(root))


def affinity() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_cores(root: Path = _ROOT) -> int:
    """The number of cores in this process's cpuset, or else in the machine."""
    for group in _cgroups(root, "cpuset"):
        listed = _text(group / "cpuset.cpus.effective") or _text(group / "cpuset.cpus")
        if ranges := re.findall(r"(\d+)(?:-(\d+))?", listed):
            return sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return os.cpu_count() or 1


def cpu_quota(root: Path = _ROOT) -> float:
    """The tightest quota on this process's cgroup and its ancestors, in cores; else infinity."""
    cores = float("inf")
    for group in _cgroups(root, "cpu"):
        match _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        ):
            case [quota, period] if quota > 0 and period > 0:
                cores = min(cores, quota / period)
    return cores


def memory_limit(root: Path = _ROOT) -> int:
    """Bytes of memory in the machine, or in the container if that is less."""
    return min([_system_memory(root)[0], *(limit for limit, _ in _cgroup_memory(root))])


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated without swapping or meeting a cgroup's limit."""
    return min([_system_memory(root)[1], *(free for _, free in _cgroup_memory(root))])


def private_memory(pid: int, root: Path = _ROOT) -> int | None:
    """Bytes that ending this process would free. None if it has gone or may not be read."""
    fields = _table(root / f"proc/{pid}/smaps_rollup")
    if "Private_Dirty" in fields:
        # Shared memory that only this process has touched counts as private, but not as anonymous.
        dirty = fields["Private_Dirty"]
        return 1024 * (min(dirty, fields.get("Pss_Anon", dirty)) + fields["SwapPss"])
    fields = _table(root / f"proc/{pid}/smaps")
    if fields["Rss"] and fields["Pss"] == fields["Rss"]:  # This is gVisor, which hides sharing.
        return _memory_since_fork(pid, fields["Anonymous"], root)

    import psutil

    try:
        process = psutil.Process(pid)
        try:
            return int(process.memory_full_info().uss) or None
        except (psutil.AccessDenied, OSError):  # macOS and Wine may show only the resident size.
            return int(process.memory_info().rss) or None
    except psutil.Error:
        return None


def _memory_since_fork(pid: int, anonymous_kb: int, root: Path) -> int:
    """gVisor calls every page private, so we subtract what a worker inherited from its template.

    That misses inherited pages which the worker has since written to, so we add the usual amount.
    """
    parent = _table(root / f"proc/{pid}/status").get("PPid", os.getpid())
    if parent != os.getpid():  # Our own children are fresh interpreters, and inherit nothing.
        inherited_kb = _table(root / f"proc/{parent}/smaps")["Anonymous"]
        anonymous_kb = max(0, anonymous_kb - inherited_kb) + _USUALLY_WRITTEN_KB
    return 1024 * anonymous_kb


def _system_memory(root: Path) -> tuple[int, int]:
    fields = _table(root / "proc/meminfo")
    if "MemAvailable" in fields:
        return 1024 * fields["MemTotal"], 1024 * fields["MemAvailable"]

    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _cgroup_memory(root: Path) -> list[tuple[int, int]]:
    """Each memory limit over this process, and what is free under it."""
    found = []
    for limit_file, usage_file, cache in _memory_files(root):
        match _numbers(limit_file):
            case [limit] if 0 <= limit < _UNLIMITED:
                # Reading a dataset fills the limit with page cache, which the kernel gives up.
                stat = _table(limit_file.with_name("memory.stat"))
                used = sum(_numbers(usage_file)) - sum(stat[line] for line in cache)
                found.append((limit, max(0, limit - max(0, used))))
    return found


@functools.lru_cache(maxsize=8)
def _memory_files(root: Path) -> list[tuple[Path, Path, list[str]]]:
    return [
        (group / limit, group / usage, cache)
        for group in _cgroups(root, "memory")
        for limit, usage, *cache in _MEMORY_FILES
        if _text(group / limit)
    ]


@functools.lru_cache(maxsize=8)
def _cgroups(root: Path, controller: str) -> tuple[Path, ...]:
    """The folders of this process's cgroup and of its visible ancestors, whose limits bind too."""
    paths = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controller in controllers.split(","):
            paths["cgroup"] = path
        elif not controllers:
            paths["cgroup2"] = path

    folders: list[Path] = []
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        match mount.split(), system.split():
            case [_, _, _, top, point, *_], [kind, *_, options] if kind in paths:
                if kind == "cgroup" and controller not in options.split(","):
                    continue
                own, top = PurePosixPath(paths[kind]), _unescape(top)
                # A container may mount its own group as the top, under a name that it can't see.
                below = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
                base = root / _unescape(point).lstrip("/")
                folders += [base / part for part in (below, *below.parents)]
    return tuple(folders)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError as error:
        if is_out_of_descriptors(error):  # Otherwise "no limit" would be cached as the answer.
            raise with_descriptor_advice(error) from None
        return ""


def _numbers(path: Path) -> list[int]:
    """The integers in a file; none if it is missing or says "max"."""
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:
        return []


def _table(path: Path) -> Counter[str]:
    """Read a file's "name number" rows. Rows of one name, as smaps has, are added up."""
    totals: Counter[str] = Counter()
    for name, value in _ROW.findall(_text(path)):
        totals[name] += int(value)
    return totals
