"""A model's own server on each slice. A small script tells what it was given; llama.cpp is the real thing."""

import json
import os
import socket
import sys
import urllib.request

import psutil
import pytest

from migload.common.errors import BadInput, CannotMeasure
from migload.scenario.files import build_scenario, scenario_content
from migload.serving import commands
from migload.serving.fleet import FleetOptions
from migload.serving.logs import command_cause
from support.commands import finish, migload, start, wait_until
from support.llama import llama_program
from support.mlserver import mlserver_program, write_models
from support.nvml import Host
from support.triton import echo_model

SCRIPT = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

daemon = subprocess.Popen(["sleep", "120"], start_new_session=True)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path in ("/health", "/v1/seen") else 404)
        self.end_headers()
        seen = {"argv": sys.argv[3:], "env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0))}
        self.wfile.write(json.dumps(seen | {"cwd": os.getcwd(), "pids": [os.getpid(), daemon.pid]}).encode())

HTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
"""
COMMAND = [sys.executable, "-c", SCRIPT, "{host}", "{port}"]
DOCKER = """
case $1 in
  info) echo nvidia ;;
  inspect) echo 0 ;;
  rm) touch "$CALLS/removed" ;;
  run) printf '%s\\0' "$@" > "$CALLS/run"
       while [ "${1#--entrypoint=}" = "$1" ]; do shift; done
       program=${1#--entrypoint=}; shift 2; exec "$program" "$@" ;;
esac
"""

# As Apptainer's manual has it: --cleanenv leaves only what has the prefix APPTAINERENV_.
APPTAINER = f"""exec {sys.executable} -c '
import json, os, sys
json.dump(sys.argv[1:], open(os.environ["CALLS"] + "/" + sys.argv[1], "w"))
if sys.argv[1] == "pull":
    sys.exit(open(sys.argv[-2], "w").close())
env = {{k[13:]: v for k, v in os.environ.items() if k.startswith("APPTAINERENV_")}}
argv = sys.argv[[word.endswith(".sif") for word in sys.argv].index(True) + 1 :]
os.execve(argv[0], argv, env)
' "$@"
"""


def own(*words, **keys):
    return {"models": {"m": {"command": [*COMMAND, *words], **keys}}}


def seen(url):
    with urllib.request.urlopen(f"{url}/seen") as response:
        return json.load(response)


def gone(pids):
    return not any(p.pid in pids and p.info["status"] != "zombie" for p in psutil.process_iter(["status"]))


def test_each_slice_gets_a_confined_server_with_its_words_as_written(fleet_of, tmp_path, monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two slices need two cores")
    monkeypatch.setenv("OURS", "s3cret")
    words = ["$(touch hacked); *", '{"a": {port}}', "${port}", "{model}", "{cores}", "{max_batch}"]
    keys = own(*words, max_batch=4, env={"HF_TOKEN": "${OURS}", "SIZE": "{max_batch}"})
    with fleet_of([{"slice": "1cpu"}, {"slice": "1cpu", "max_batch": 9}], **keys) as fleet:
        first, second = (seen(server.url) for server in fleet.servers)
        port = fleet.servers[0].url.split(":")[2].removesuffix("/v1")
        assert {(s.protocol, s.launcher, s.backend) for s in fleet.servers} == {("openai", "command", None)}
    assert first["argv"] == [words[0], f'{{"a": {port}}}', "${port}", "m", "1", "4"]
    assert (first["env"]["HF_TOKEN"], first["env"]["CUDA_VISIBLE_DEVICES"]) == ("s3cret", "")
    assert (second["argv"][-1], second["env"]["SIZE"], first["cwd"]) == ("9", "9", str(tmp_path))
    assert len(first["cpus"]) == len(second["cpus"]) == 1 and first["cpus"] != second["cpus"]
    assert not (tmp_path / "hacked").exists()
    wait_until(lambda: gone(first["pids"] + second["pids"]))


def test_on_a_gpu_each_server_sees_only_its_slice(fleet_of, tmp_path, monkeypatch):
    Host(tmp_path, monkeypatch, "a100-80gb")
    with fleet_of("2x3g", FleetOptions(yes=True), **own()) as fleet:
        devices = [seen(server.url)["env"]["CUDA_VISIBLE_DEVICES"] for server in fleet.servers]
        assert devices == [where.uuid for where in fleet.slices]
    assert len(set(devices)) == 2 and all(device.startswith("MIG-") for device in devices)


def test_an_image_runs_in_a_container_that_is_removed(fleet_of, put_on_path, tmp_path, monkeypatch):
    put_on_path("docker", DOCKER)
    monkeypatch.setenv("CALLS", str(tmp_path))
    monkeypatch.setenv("OURS", "s3cret")
    keys = own(image="vllm/vllm-openai:v1", env={"HF_TOKEN": "${OURS}"}, mounts=".:/models:ro")
    with fleet_of("1cpu", **keys) as fleet:
        assert seen(fleet.servers[0].url)["env"]["HF_TOKEN"] == "s3cret"
    run = (tmp_path / "run").read_text().split("\0")
    assert {"HF_TOKEN", "NVIDIA_VISIBLE_DEVICES=void", "vllm/vllm-openai:v1", "--cpuset-cpus"} <= set(run)
    assert f"type=bind,source={tmp_path},target=/models,readonly" in run
    assert "s3cret" not in str(run) and (tmp_path / "removed").exists()


def test_apptainer_runs_an_image_where_docker_does_not_answer(fleet_of, put_on_path, tmp_path, monkeypatch):
    put_on_path("docker", "exit 1")
    put_on_path("apptainer", APPTAINER)
    for name, value in {"CALLS": tmp_path, "XDG_CACHE_HOME": tmp_path, "OURS": "s3cret $(id)"}.items():
        monkeypatch.setenv(name, str(value))
    host = Host(tmp_path, monkeypatch, "a100-80gb")
    host.gpu.cut(at4="3g.40gb")
    host.give(4)
    keys = own(image="vllm/vllm-openai:v1", env={"HF_TOKEN": "${OURS}"}, mounts=".:/models:ro")
    with fleet_of(None, **keys) as fleet:
        (server,), inside = fleet.servers, seen(fleet.servers[0].url)
        assert inside["pids"][0] in server.pids()
    assert (inside["env"]["HF_TOKEN"], inside["env"]["CUDA_VISIBLE_DEVICES"]) == (
        "s3cret $(id)",
        server.where.uuid,
    )
    pull, run = (json.loads((tmp_path / name).read_text()) for name in ("pull", "exec"))
    (file,) = (tmp_path / "migload").glob("*.sif")
    assert pull[-1] == "docker://vllm/vllm-openai:v1" and "s3cret" not in str(run)
    mount = f"type=bind,source={tmp_path},target=/models,readonly"
    assert run[:8] == ["exec", "--cleanenv", "--no-eval", "--nv", "--mount", mount, str(file), sys.executable]
    wait_until(lambda: gone(inside["pids"]))


@pytest.mark.slow
def test_a_slice_holds_a_triton_beside_a_models_own_server(fleet_of, models):
    echo_model(models, "echo")
    workloads = [{"model": "m", "rate": 1}, {"model": "echo", "rate": 1}]
    with fleet_of("1cpu", **own(), workloads=workloads) as fleet:
        assert [(s.models, s.protocol) for s in fleet.servers] == [(["echo"], "grpc"), (["m"], "openai")]


@pytest.mark.slow
def test_no_server_outlives_a_kill(tmp_path):
    content = own() | {"workloads": [{"model": "m", "rate": 1}], "layouts": {"one": "1cpu"}}
    (tmp_path / "s.yaml").write_text(json.dumps(content))
    process = start("migload", "serve", tmp_path / "s.yaml", "--out", tmp_path / "out")
    wait_until((aimed := tmp_path / "out" / "scenario.yaml").exists)
    pids = seen(next(word for word in aimed.read_text().split() if word.startswith("http://")))["pids"]
    process.kill()
    finish(process)
    wait_until(lambda: gone(pids))


@pytest.mark.slow
def test_llama_cpps_own_words_say_why_it_did_not_start(fleet_of):
    command = [llama_program(), "-m", "absent.gguf", "--offline", "--host", "{host}", "--port", "{port}"]
    with (
        pytest.raises(CannotMeasure, match=r"(?s)exited with status 1.*absent\.gguf.*server-1cpu-0\.log"),
        fleet_of("1cpu", models={"m": {"command": command}}),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "ours", "spare"), [("grpc", "GRPC", "HTTP"), ("http", "HTTP", "GRPC")])
def test_mlserver_is_started_and_loaded(tmp_path, protocol, ours, spare):
    write_models(tmp_path / "models")
    env = {f"MLSERVER_{ours}_PORT": "{port}", f"MLSERVER_{spare}_PORT": "{port2}"}
    server = {"command": [mlserver_program(), "start", "models"], "protocol": protocol, "env": env}
    content = {"models": {"declared": server}, "layouts": {"one": "1cpu"}, "duration": "0.5s", "warmup": 0}
    (tmp_path / "s.yaml").write_text(json.dumps(content | {"workloads": [{"model": "declared", "rate": 20}]}))
    done = migload("run", tmp_path / "s.yaml", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "out" / "summary.json").read_text())["workloads"]["declared"]
    assert result["ok"] == result["scheduled"] > 0


def test_a_wrong_ready_path_a_slow_start_and_a_taken_port_are_named(fleet_of, monkeypatch):
    monkeypatch.setattr(commands, "WRONG_QUESTION_S", 0.1)
    with (
        pytest.raises(BadInput, match=r"is up, but /healthz answers HTTP 404"),
        fleet_of("1cpu", **own(ready="healthz")),
    ):
        pass
    asleep = {"m": {"command": ["sleep", "{port}"], "ready_timeout": "0.2s"}}
    with (
        pytest.raises(CannotMeasure, match=r"not ready after.*nothing listens"),
        fleet_of("1cpu", models=asleep),
    ):
        pass
    with socket.create_server(("127.0.0.1", 0)) as other:
        options = FleetOptions(first_port=other.getsockname()[1])
        with pytest.raises(CannotMeasure, match="is taken"), fleet_of("1cpu", options, **own()):
            pass


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "vllm serve x --port {port}"}, r"as a list: \[vllm, serve, x, --port, '\{port\}'\]"),
        ({"command": ["vllm", "--port", 8000]}, "a port of its own"),
        ({"command": ["docker", "run", "{port}"]}, "Give 'image'"),
        ({"command": ["vllm", "--api-key=abc", "{port}"]}, "takes a secret"),
        ({"command": ["x", "{port}"], "env": {"HF_TOKEN": "hf_abc"}}, "looks like a secret"),
        ({"command": ["x", "{port}"], "env": {"CUDA_VISIBLE_DEVICES": 0}}, "confine the server"),
        ({"command": ["x", "{port}"], "env": {"HF_TOKEN": "${NOT_SET_HERE}"}}, "needs the variable"),
        ({"command": ["x", "{port}"], "source": "resnet18"}, "Keep one"),
        ({"command": ["x", "{port}"], "max_batch": 4}, "reaches this server only through"),
        ({"command": ["no-such-server", "{port}"]}, "no program here. Install it"),
    ],
)
def test_what_cannot_start_is_refused_at_once(fleet_of, server, message):
    with pytest.raises(BadInput, match=message), fleet_of("1cpu", models={"m": server}):
        pass


def test_a_stored_scenario_reads_back_the_same(tmp_path):
    server = {
        "image": "i",
        "command": ["x", {"port": None}, 1.5, True],
        "mounts": ["a:/b:ro"],
        "env": {"A": 1},
    }
    scenario = build_scenario({"models": {"m": server}, "workloads": [{"model": "m", "rate": 1}]}, tmp_path)
    assert scenario.models["m"].command == ("x", "{port}", "1.5", "true")
    assert scenario.workloads[0].api == "chat"
    assert build_scenario(scenario_content(scenario)).models == scenario.models


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("ValueError: invalid literal for int() with base 10: 'MIG-1a2b'", "cannot read a UUID"),
        ("ValueError: No available memory for the cache blocks.", "Choose a larger slice"),
    ],
)
def test_vllms_known_failures_get_their_fix(error, advice):
    prefix = "(EngineCore pid=12) ERROR 01-02 03:04:05 [core.py:708] "
    lines = [
        "INFO starting",
        f"{prefix}Traceback (most recent call last):",
        f"{prefix}  File",
        prefix + error,
    ]
    cause = command_cause("\n".join([*lines, "RuntimeError: Engine core failed"]), in_container=False)
    assert f"\n  {error}\n  RuntimeError" in cause and advice in cause
