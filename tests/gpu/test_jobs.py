"""A Slurm job or a pod: one slice, no root, and whatever limits the scheduler adds."""

import errno
import os
import tempfile

import pytest

from migload.common import cgroups
from migload.common.errors import CannotMeasure
from migload.common.files import cache_path
from migload.common.processes import usable_cpus
from migload.gpu import given, mps
from migload.gpu.catalogue import find_gpu_type
from migload.gpu.given import given_slices
from migload.gpu.partition import partition
from migload.gpu.spec import GpuSpec
from migload.simulation.compiled import compiled
from migload.telemetry.steal import watching_steal
from support.nvml import uuid


def taken(*specs):
    with partition(specs or None, yes=True) as held:
        return [(s.name, s.uuid) for s in held.slices[0]]


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", None])
def test_a_job_takes_the_slice_that_it_was_given(host, variable):
    host.gpu.cut(at0="2g.20gb", at4="3g.40gb")
    assert given_slices(()) == []
    host.give(4, variable)
    assert given_slices(()) == [("a100-80gb", "3g.40gb", uuid(0, 4))]
    assert (taken(), host.state.changes) == ([("3g.40gb", uuid(0, 4))], 0)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_privileged_pod_keeps_to_its_slice(make_host, monkeypatch, numbered):
    host = make_host("a100-80gb", "a100-80gb")
    host.gpus[1].cut(at0="2g.20gb", at4="3g.40gb")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", uuid(1, 4))
    if numbered:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert taken() == [("3g.40gb", uuid(1, 4))]
    with pytest.raises(CannotMeasure, match="only some MIG devices"):
        taken(GpuSpec(("7g",)))


def test_a_job_with_a_whole_gpu_has_that_one_slice(host, monkeypatch):
    monkeypatch.setattr(given, "is_administrator", lambda: False)
    assert given_slices(()) == []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert given_slices(()) == [("a100-80gb", "gpu", uuid(0))]


@pytest.mark.parametrize(("call", "code"), [("os.open", errno.EROFS), ("fcntl.flock", errno.ENOLCK)])
def test_without_locks_a_gpu_can_be_used_but_not_changed(host, monkeypatch, call, code):
    host.gpu.cut(at0="7g.80gb")
    with monkeypatch.context() as patch:
        patch.setattr(call, failing(code))
        assert taken() == [("7g.80gb", uuid(0, 0))]
        with pytest.raises(CannotMeasure, match="MIGLOAD_STATE_DIR"):
            taken(GpuSpec(("4g", "3g")))
    assert host.state.changes == 0


def test_a_read_only_cache_is_read_and_a_private_one_is_written(tmp_path, monkeypatch):
    (home := tmp_path / "home" / "migload" / "server").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache_path("other") == home.with_name("other")
    monkeypatch.setattr(os, "access", lambda path, mode: mode == os.F_OK and path.exists())
    spare = tmp_path / f"migload-cache-{os.getuid()}"
    found = [cache_path("server"), cache_path("server", grows=True), cache_path("other")]
    assert found == [home, spare / "server", spare / "other"]
    spare.chmod(0o777)
    with pytest.raises(CannotMeasure, match="XDG_CACHE_HOME"):
        cache_path("other")


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compiled(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=12.5", "PERCENTAGE is 12.5"),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100", None),
        ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4G", "is 0=4G"),
        ("CUDA_MPS_PIPE_DIRECTORY=/mps SHARE=25.0", "gives each client 25.0%"),
        ("CUDA_MPS_PIPE_DIRECTORY=/mps SHARE=100.0", None),
        ("CUDA_DEVICE_SM_LIMIT_0=30", "HAMi"),
        ("CUDA_DEVICE_SM_LIMIT=0 CUDA_DEVICE_MEMORY_LIMIT_0=4096m", "HAMi"),
        ("CUDA_DEVICE_SM_LIMIT=100 CUDA_DEVICE_MEMORY_LIMIT_0=81920m", None),
    ],
)
def test_a_capped_share_does_not_pass_for_the_gpu(host, tmp_path, monkeypatch, variables, cause):
    (tmp_path / mps.CONTROL).write_text("#!/bin/sh\necho $SHARE\n")
    (tmp_path / mps.CONTROL).chmod(0o755)
    for variable in [f"PATH={tmp_path}", *variables.split()]:
        monkeypatch.setenv(*variable.split("=", 1))
    if cause is None:
        assert taken() == [("gpu", uuid(0))]
    else:
        with pytest.raises(CannotMeasure, match=cause):
            taken()


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_counts_as_that_many_cores(cgroup, membership, files, cores):
    cgroup({"membership": membership} | files)
    assert len(usable_cpus()) == cores


def test_a_run_that_its_quota_stopped_says_so(cgroup):
    cgroup({"membership": "0::/", "cpu.max": "200000 100000", "cpu.stat": "nr_periods 90\nnr_throttled 4"})
    for stops, told in ((4, False), (9, True)):
        with watching_steal(warnings := []):
            cgroup({"cpu.stat": f"nr_periods 99\nnr_throttled {stops}"})
        assert any("quota of 2 cores" in warning for warning in warnings) == told


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GB300", "gb300"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA H20-3e", None),
    ],
)
def test_a_gpu_is_known_by_its_name_where_its_pci_id_is_withheld(name, kind):
    assert getattr(find_gpu_type(name), "name", None) == kind
