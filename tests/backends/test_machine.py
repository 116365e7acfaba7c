import os

import pytest

from headlong.backends.machine import available_memory, usable_cores, usable_memory

PAIRED_THREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
    for cpu in range(16)
}
VERSION_2 = {"proc/self/cgroup": "0::/pod/app\n"}
VERSION_1 = {"proc/self/cgroup": "4:memory:/docker/ab\n1:cpu,cpuacct:/docker/ab\n"}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (range(16), {}, 16),
        (range(16), PAIRED_THREADS, 8),
        ([0, 1, 8], PAIRED_THREADS, 2),
        (range(16), VERSION_2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000\n"}, 16),
        (range(16), VERSION_2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000\n"}, 3),
        (range(16), VERSION_2 | {"sys/fs/cgroup/cpu.max": "20000 100000\n"}, 1),
        (
            range(16),
            VERSION_1
            | {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        (range(16), VERSION_1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 16),
    ],
)
def test_cores(tmp_path, monkeypatch, allowed, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert usable_cores(machine(tmp_path, files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        VERSION_2 | {"sys/fs/cgroup/pod/memory.max": "5000\n", "sys/fs/cgroup/memory.max": "max\n"},
        VERSION_1 | {"sys/fs/cgroup/memory/docker/ab/memory.limit_in_bytes": "5000\n"},
    ],
)
def test_memory(tmp_path, files):
    assert usable_memory(machine(tmp_path, files)) == 5000


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 9216),
        (
            VERSION_2
            | {
                "sys/fs/cgroup/pod/memory.max": "5000\n",
                "sys/fs/cgroup/pod/memory.stat": "anon 1200\nfile 3000\nanon_thp 7\n",
            },
            3800,
        ),
        (
            VERSION_1
            | {
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.stat": "rss 5\ntotal_cache 9\ntotal_rss 6000\n",
            },
            0,
        ),
    ],
)
def test_available_memory(tmp_path, files, available):
    files = files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:       9 kB\n"}
    assert available_memory(machine(tmp_path, files)) == available
