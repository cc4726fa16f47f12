"""The default number of threads is the physical cores, within a container's quota."""

import os
from types import SimpleNamespace

import pytest

import gradkiln as gk
from gradkiln.backends.c import cores, runtime
from gradkiln.mpi import world

SECOND = "0::/pod/job", "/ {0} rw shared:1 - cgroup2 cgroup2 rw"
FIRST = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/", "/docker/abc {0} ro - cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("system", "files", "threads"),
    [
        (("0::/", SECOND[1]), {"cpu.max": "100000 100000"}, 1),
        (SECOND, {"pod/job/cpu.max": "125000 50000"}, 2),
        (SECOND, {"pod/job/cpu.max": "20000 100000"}, 1),
        (SECOND, {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        (SECOND, {"pod/job/cpu.max": "max 100000", "pod/other/cpu.max": "100000 100000"}, 32),
        (SECOND, {"pod/job/cpu.max": "4800000 100000"}, 32),
        (FIRST, {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"}, 2),
        (FIRST, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 32),
        (None, {}, 32),
    ],
)
def test_a_quota_on_a_large_host(system, files, threads, tmp_path, monkeypatch):
    if system is not None:
        (tmp_path / "cgroup").write_text(system[0] + "\n")
        mounts = ["/ /proc rw - proc proc rw", system[1].format(tmp_path / "groups")]
        (tmp_path / "mountinfo").write_text("".join(f"36 27 0:32 {line}\n" for line in mounts))
    for name, text in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(text + "\n")
    for processor in range(64):  # Two to a core.
        (folder := tmp_path / f"cpu{processor}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{processor % 32},{processor % 32 + 32}\n")
    monkeypatch.setattr(cores, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(cores, "_core_of", cores._core_of.__wrapped__)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(cores, "quota", cores.quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(runtime, "_threads", None)
    monkeypatch.delenv("GRADKILN_THREADS", raising=False)
    assert gk.get_num_threads() == threads
    monkeypatch.setenv("GRADKILN_THREADS", "5")
    assert gk.get_num_threads() == 5


@pytest.mark.parametrize(("quota", "threads"), [(6.0, 3), (1.0, 1), (float("inf"), 32)])
def test_the_ranks_on_one_host_share_its_quota(quota, threads, monkeypatch):
    monkeypatch.setattr(cores, "_core_of", str)
    for module in (cores, world):
        monkeypatch.setattr(module, "quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.setattr(runtime, "_threads", None)
    monkeypatch.delenv("GRADKILN_THREADS", raising=False)
    others = [("here", set(range(32, 64))), ("there", set(range(32)))]
    ranks = SimpleNamespace(_mpi=SimpleNamespace(Get_processor_name=lambda: "here"), gather=lambda own: [own, *others])
    world.World._share_cores(ranks)
    assert gk.get_num_threads() == threads
