import math
import os
import subprocess
import sys

import pytest

from feedline._system import machine

GB = 1 << 30
V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "33 32 0:30 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "34 32 0:31 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "36 32 0:33 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)


@pytest.fixture
def system(tmp_path):
    """Builds /proc and /sys for a machine with 64 GB, of which 40 are available."""

    def build(cgroup, mounts, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files["proc/self/cgroup"], files["proc/self/mountinfo"] = cgroup, mounts
        files["proc/meminfo"] = f"MemTotal:  {64 << 20} kB\nMemAvailable:  {40 << 20} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


def test_v2_takes_the_tightest_quota_among_ancestors(system):
    files = {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "cpu.max": "8000 1000"}
    assert machine.cpu_quota(system("0::/a/b", V2, files)) == 1.5


@pytest.mark.parametrize(
    ("top", "folder"), [("/", "docker/abc/"), ("/docker/abc", ""), ("/elsewhere", "")]
)
def test_v1_limits_are_found_however_the_container_mounts_them(system, top, folder):
    root = system(
        "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/",
        V1.format(top=top),
        {
            f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 50000,
            f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
            f"memory/{folder}memory.limit_in_bytes": 4 * GB,
            f"memory/{folder}memory.usage_in_bytes": 3 * GB,
            f"memory/{folder}memory.stat": f"inactive_file 1\ntotal_inactive_file {GB}",
        },
    )
    assert machine.cpu_budget(root) == 0.5
    assert (machine.memory_limit(root), machine.available_memory(root)) == (4 * GB, 2 * GB)


def test_unlimited_groups_leave_the_machines_own_figures(system):
    root = system(
        "4:memory:/\n2:cpu,cpuacct:/",
        V1.format(top="/"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 9223372036854771712,
        },
    )
    assert machine.cpu_quota(root) == math.inf
    assert (machine.memory_limit(root), machine.available_memory(root)) == (64 * GB, 40 * GB)


def test_page_cache_counts_as_free_but_shared_memory_does_not(system):
    stat = f"file {6 * GB}\nshmem {GB}\ninactive_file {3 * GB}\nactive_file {2 * GB}"
    files = {"memory.max": 8 * GB, "memory.current": 8 * GB, "memory.stat": stat}
    assert machine.available_memory(system("0::/", V2, files)) == 5 * GB


def test_a_parent_that_siblings_have_filled_binds_before_the_groups_own_limit(system):
    files = {
        "pod/memory.high": 16 * GB,
        "pod/memory.current": 15 * GB,
        "pod/job/memory.max": 8 * GB,
        "pod/job/memory.current": GB,
    }
    root = system("0::/pod/job", V2, files)
    assert (machine.memory_limit(root), machine.available_memory(root)) == (8 * GB, GB)


def test_odd_names_and_garbled_files_are_no_error(system):
    mounts = "garbled\n30 23 0:26 / /sys/fs/cgroup/my\\040groups rw - cgroup2 none rw"
    files = {"my groups/a:b/cpu.max": "200000 100000", "my groups/cpu.max": "what 0"}
    assert machine.cpu_quota(system("garbled\n0::/a:b", mounts, files)) == 2


def test_a_system_without_proc_falls_back_to_psutil(tmp_path):
    assert 0 < machine.available_memory(tmp_path) <= machine.memory_limit(tmp_path)
    assert machine.private_memory(os.getpid(), tmp_path) > 1 << 20


def test_affinity_bounds_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5, 9}, raising=False)
    assert machine.cpu_budget(tmp_path) == 3


def test_private_memory_counts_what_a_process_wrote_but_not_its_slots():
    script = (
        "import mmap; own = b'x' * (60 << 20); slot = mmap.mmap(-1, 60 << 20); slot.write(own);"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        size = machine.private_memory(child.pid)
        child.communicate(b"\n")
    assert 60 << 20 < size < 100 << 20
    assert machine.private_memory(child.pid) is None


def test_a_cpuset_gives_the_containers_cores(system, tmp_path):
    root = system("0::/job/task", V2, {"job/cpuset.cpus.effective": "0-3,8,10-11"})
    assert machine.container_cores(root) == 7
    assert machine.container_cores(tmp_path / "elsewhere") == os.cpu_count()


@pytest.mark.parametrize(
    ("parent", "expected_mb"), [(7, 4 + 4), (os.getpid(), 644)], ids=["forked", "fresh"]
)
def test_under_gvisor_a_worker_is_not_charged_for_what_it_inherited(tmp_path, parent, expected_mb):
    def mapping(size, anonymous):
        return (
            f"7f00-7fff rw-p 00000000 00:00 0\nRss: {size} kB\nPss: {size} kB\n"
            f"Shared_Dirty: 0 kB\nPrivate_Dirty: {size} kB\nAnonymous: {anonymous} kB\n"
        )

    for pid, megabytes in [(7, 640), (8, 644)]:
        (folder := tmp_path / "proc" / str(pid)).mkdir(parents=True)
        (folder / "smaps").write_text(mapping(megabytes << 10, megabytes << 10) + mapping(9999, 0))
        (folder / "status").write_text(f"Name:\tpython\nPPid:\t{parent}\n")
    assert machine.private_memory(8, tmp_path) == expected_mb << 20
