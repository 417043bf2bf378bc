"""GPU slices, against stand-ins for NVML, docker and MPS that record calls and start the real Triton."""

import csv
import os
import platform
import shlex
import subprocess

import numpy as np
import psutil
import pytest

from migload.cli.checkup import examine
from migload.common.errors import BadInput, CannotMeasure
from migload.scenario.layout import SliceSpec
from migload.scenario.servers import ServerSpec
from migload.serving.docker import DEFAULT_IMAGE, DockerImage, docker_cause
from migload.serving.fleet import FleetOptions
from migload.serving.launchers import InImage, Launch, Recipe, choose_launcher
from migload.serving.layout import Slice
from support.nvml import Host, uuid
from support.triton import echo_model, embedded_command, infer, onnx_model

YES = FleetOptions(yes=True)
ROW = np.ones((1, 64), "float32")

DOCKER = """
printf '%s\\t' "$@" > "$CALLS/docker-$1-$$"
case $1 in
  image) [ -e "$CALLS/pulled" ] ;;
  info) echo "io.containerd.runc.v2 runc nvidia " ;;
  pull) touch "$CALLS/pulled" ;;
  inspect) cat "$CALLS/$4" ;;
  run) echo $$ > "$CALLS/$4"
       while [ "$1" != tritonserver ]; do shift; done
       shift; exec {triton} "$@" ;;
esac
"""
# A client is whoever has the daemon's pipe folder in its environment, unless MPS_DEAF is set.
LOCAL = """
[ -z "$CUDA_MPS_PIPE_DIRECTORY" ] || echo $$ >> "$CUDA_MPS_PIPE_DIRECTORY/clients"
exec {triton} "$@"
"""
MPS = """
cd "$CUDA_MPS_PIPE_DIRECTORY"
if [ "$1" = -f ]; then echo "$CUDA_VISIBLE_DEVICES" >> "$CALLS/daemons"; touch control; exec sleep 120; fi
[ -e control ] || exit 1
read -r command _ client
case $command in
  get_server_list) echo 77 ;;
  get_client_list) [ -n "$MPS_DEAF" ] || cat clients ;;
  terminate_client) kill -0 "$client" && echo "$client" >> "$CALLS/terminated" && echo 0 ;;
esac
"""


@pytest.fixture
def calls(tmp_path, put_on_path, monkeypatch):
    argv, env = embedded_command()
    triton = shlex.join(["env", *(f"{key}={value}" for key, value in env.items()), *argv])
    put_on_path("docker", DOCKER.format(triton=triton))
    put_on_path("tritonserver", LOCAL.format(triton=triton))
    put_on_path("nvidia-cuda-mps-control", MPS)
    (tmp_path / "calls").mkdir()
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return tmp_path / "calls"


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch, "a100-80gb")
    before = host.gpu.settings()
    yield host
    assert host.gpu.settings() == before


def recorded(calls, command):
    return [path.read_text().split("\t")[:-1] for path in calls.glob(f"docker-{command}-*")]


def values(argv, flag):
    return [argv[index + 1] for index, arg in enumerate(argv) if arg == flag]


@pytest.mark.slow
def test_docker_pulls_once_then_runs_and_removes_one_container_for_each_mig_device(
    fleet_of, models, calls, host
):
    folder = echo_model(models, "m", "instance_group { kind: KIND_CPU }")
    with fleet_of("4g+3g", YES, server={"launcher": "docker", "args": ["--log-verbose=0"]}) as fleet:
        assert [(s.where.name, s.where.gpu, s.launcher, s.backend) for s in fleet.servers] == [
            (name, uuid(0), "docker", "native") for name in ("4g.40gb", "3g.40gb")
        ]
        assert all(infer(server.url, "m", INPUT=ROW) and server.pids() for server in fleet.servers)
        assert any("KIND_CPU" in warning for warning in fleet.warnings)
    runs = recorded(calls, "run")
    assert recorded(calls, "pull") == [["pull", DEFAULT_IMAGE]]
    assert sorted(values(run, "--env")[0] for run in runs) == [
        f"NVIDIA_VISIBLE_DEVICES={uuid(0, at)}" for at in (0, 4)
    ]
    for run in runs:
        assert ("--runtime=nvidia" in run, "--gpus" in run) == (True, False)
        assert f"type=bind,source={folder},target={folder},readonly" in values(run, "--mount")
        assert (values(run, DEFAULT_IMAGE), run[-1]) == (["tritonserver"], "--log-verbose=0")
        assert "--grpc-address=127.0.0.1" in run
        assert ["rm", "--force", *values(run, "--name")] in recorded(calls, "rm")


@pytest.mark.slow
def test_mps_inside_one_mig_slice_beside_time_slicing_in_another(fleet_of, models, calls, host):
    echo_model(models, "m")
    layout = [
        {"slice": "4g", "servers": 2, "sharing": "mps", "mps_threads": 50},
        {"slice": "3g", "servers": 2},
    ]
    with fleet_of(layout, YES, server={"launcher": "auto"}) as fleet:
        seen = [
            (
                s.where.sharing,
                s.where.server_weight,
                env["CUDA_VISIBLE_DEVICES"],
                env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
            )
            for s in fleet.servers
            for env in [psutil.Process(s.pid).environ()]
        ]
        assert {server.launcher for server in fleet.servers} == {"local"}
        # The daemon ends a preempted client's work while that client is still alive.
        assert [fleet.servers[at].kill() for at in (1, 2)] == [None, None]
        assert (calls / "terminated").read_text().split() == [str(fleet.servers[1].pid)]
    assert seen == [("mps", 2, uuid(0, 0), "50")] * 2 + [("time-slicing", 1.5, uuid(0, 4), None)] * 2
    assert (calls / "daemons").read_text().split() == [uuid(0, 0)]


@pytest.mark.slow
def test_a_server_that_missed_the_mps_daemon_is_an_error(fleet_of, models, calls, host, monkeypatch):
    echo_model(models, "m")
    monkeypatch.setenv("MPS_DEAF", "1")
    with (
        pytest.raises(CannotMeasure, match="gpu-0 should use MPS"),
        fleet_of({"slice": "gpu", "sharing": "mps"}, server={"launcher": "local"}),
    ):
        pass


@pytest.mark.slow
def test_an_onnx_model_on_a_gpu_slice_without_cuda_is_an_error(fleet_of, models, host, monkeypatch):
    """The build seems to fit, so the real Triton gets to say that it finds no driver."""
    monkeypatch.setattr("migload.gpu.readiness.runtime_obstacle", lambda _: None)
    onnx_model(models, "m")
    with (
        pytest.raises(CannotMeasure, match=r"'m' did not load.*driver is missing, or too old"),
        fleet_of(None),
    ):
        pass


def test_auto_prefers_a_native_server_on_a_gpu_and_pulls_nothing(calls, tmp_path, monkeypatch):
    def chosen(on_gpu, backend="onnxruntime"):
        return choose_launcher(ServerSpec(), [backend], on_gpu=on_gpu).name

    (tmp_path / "bin/touch").symlink_to("/bin/touch")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert [chosen(True), chosen(False), chosen(False, "tensorrt")] == ["local", "embedded", "local"]
    (tmp_path / "bin/tritonserver").unlink()
    assert chosen(True) == "embedded"
    (calls / "pulled").touch()
    assert [chosen(True), chosen(False)] == ["docker", "embedded"]
    assert not recorded(calls, "pull")


def test_auto_and_doctor_find_the_image_that_apptainer_has_pulled(put_on_path, tmp_path, monkeypatch):
    put_on_path("apptainer", 'touch "$2"')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert choose_launcher(ServerSpec(), [], on_gpu=True).name == "embedded"
    subprocess.run(examine._apptainer_check().fix.partition("run: ")[2], shell=True, env={"PATH": path})
    assert choose_launcher(ServerSpec(), [], on_gpu=True).name == "apptainer"
    assert examine._apptainer_check().status == "ok"


@pytest.mark.slow
def test_apptainer_runs_triton_from_a_file_beside_the_scenario(
    fleet_of, models, put_on_path, calls, tmp_path
):
    record = 'printf \'%s\\t\' "$@" > "$CALLS/docker-apptainer-$$"'
    put_on_path("apptainer", f'{record}; while [ "$1" != tritonserver ]; do shift; done; exec "$@"')
    folder, server = echo_model(models, "m"), {"image": "triton.sif"}
    for keys, refusal in (({}, "is no file"), ({"launcher": "docker"}, "Only Apptainer runs")):
        with pytest.raises(BadInput, match=refusal), fleet_of("1cpu", server=server | keys):
            pass
    (tmp_path / "triton.sif").touch()
    with fleet_of("1cpu", server=server) as fleet:
        (one,) = fleet.servers
        assert infer(one.url, "m", INPUT=ROW) and (one.launcher, one.backend) == ("apptainer", "native")
    (run,) = recorded(calls, "apptainer")
    assert values(run, str(tmp_path / "triton.sif")) == ["tritonserver"] and "--nv" not in run
    assert f"type=bind,source={folder},target={folder},readonly" in values(run, "--mount")


def test_a_docker_engine_that_is_down_is_reported_in_its_own_words(fleet_of, models, put_on_path):
    echo_model(models, "m")
    put_on_path("docker", "echo 'Is the docker daemon running?' >&2; exit 1")
    with (
        pytest.raises(CannotMeasure, match="daemon running"),
        fleet_of("1cpu", server={"launcher": "docker"}),
    ):
        pass


def docker_argv(tmp_path, env=None, cpus=None):
    where = Slice(SliceSpec(slice="1g"), "1g", 1, cpus=cpus, env=env or {})
    recipe = Recipe(InImage(None, DockerImage), [], tmp_path / "log", where)
    return recipe.launcher.command(Launch(recipe, "token", tmp_path, 9001, None)).argv


def test_a_container_under_mps_shares_the_daemons_pipes_memory_and_user(tmp_path, put_on_path):
    put_on_path("docker", "echo runc")
    argv = docker_argv(tmp_path, {"CUDA_VISIBLE_DEVICES": "MIG-1", "CUDA_MPS_PIPE_DIRECTORY": "/pipes"})
    assert "--ipc=host" in argv
    assert values(argv, "--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert values(argv, "--env") == ["CUDA_MPS_PIPE_DIRECTORY=/pipes"]
    assert "type=bind,source=/pipes,target=/pipes" in values(argv, "--mount")


def test_without_nvidias_runtime_docker_gets_the_device_and_a_stale_cdi_spec_gets_the_fix(
    tmp_path, put_on_path
):
    put_on_path("docker", "echo 'runc nvidia-cdi '")
    assert values(docker_argv(tmp_path, {"CUDA_VISIBLE_DEVICES": "MIG-1"}), "--gpus") == ['"device=MIG-1"']
    log = "docker: Error response from daemon: CDI device injection failed: unresolvable CDI devices a=MIG-1"
    assert "nvidia-ctk runtime configure" in docker_cause(log)


def test_a_container_on_a_mac_is_published_on_loopback_with_its_cores_and_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    argv = docker_argv(tmp_path, {"CUDA_VISIBLE_DEVICES": ""}, (2, 3))
    assert [arg for arg in argv if arg.startswith(("--publish", "--gpus"))] == [
        "--publish=127.0.0.1:9001:9001"
    ]
    assert values(argv, "--cpuset-cpus") == ["2,3"]


def test_names_cannot_add_options_to_dockers_command_line(tmp_path):
    folder = tmp_path / 'a,b"c'
    (mount,) = csv.reader(values(docker_argv(folder), "--mount"))
    assert mount == ["type=bind", f"source={folder}", f"target={folder}", "readonly"]
    with pytest.raises(BadInput, match="not the name of an image"):
        InImage("--privileged", DockerImage)


@pytest.mark.parametrize("launcher", ["embedded", "local", "docker", "apptainer"])
def test_no_launcher_lets_a_shell_read_the_name_of_a_python_model(launcher, put_on_path):
    put_on_path("tritonserver", "true")
    chosen = choose_launcher(ServerSpec(launcher=launcher), ["python"], on_gpu=False)
    with pytest.raises(CannotMeasure, match="holds ';'"):
        chosen.check({"plain": "python", "a;b": "python"})
    if launcher == "local":
        chosen.check({"a;b": "onnxruntime", "modèle": "python"})
