"""The generated router, under Debian's nginx, before real Tritons started by the generated commands."""

import json
import os
import re
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np
import pytest
import yaml
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from migload.common.processes import Child, free_port
from migload.run.endpoints import given_endpoints, named_gpus, origin_of
from migload.scenario.files import load_scenario
from migload.serving.deploy import stage
from migload.studies.capacity.document import gpu_count
from support.commands import migload, wait_until
from support.nginx import NGINX
from support.triton import embedded_command, python_model, request_inputs

ROUTED_HTTP, ROUTED_GRPC = 17196, 17197
WEIGHTED = [{"slice": "1cpu", "weight": weight} for weight in (4, 2, 1)]
TENSORS = """
    input { name: "INPUT" data_type: TYPE_FP32 dims: -1 }
    output { name: "OUTPUT" data_type: TYPE_FP32 dims: -1 }
"""
# A request that starts with -7 is held until the gate exists.
GATED_ECHO = """
    import os, time
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            array = requests[0].inputs()[0].as_numpy()
            while array[0] == -7 and not os.path.exists(os.environ["GATE"]):
                time.sleep(0.01)
            return [pb.InferenceResponse([pb.Tensor("OUTPUT", array)])]
"""

needs_nginx = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


def weights(folder):
    """By upstream, each server's weight."""
    upstreams = re.findall(r"upstream (\S+)-grpc \{(.*?)\}", (folder / "router.conf").read_text(), re.DOTALL)
    return {name: list(map(int, re.findall(r"weight=(\d+)", body))) for name, body in upstreams}


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.split(":")[1]))) == 0


def http(url, path, body=None):
    request = urllib.request.Request(f"http://{url}{path}", body and json.dumps(body).encode())
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


class Project:
    """A Compose project without containers. Only its ports and its mounts' paths are changed."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.urls = folder, stack, {}
        ports = {str(port): str(free_port()) for port in range(8000, 8030)}
        ports |= {str(port): str(free_port()) for port in (ROUTED_HTTP, ROUTED_GRPC)}
        for name in ("compose.yaml", "router.conf", "scenario.yaml"):
            text = re.sub(
                rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], (folder / name).read_text()
            )
            (folder / name).write_text(text)
        self.urls = {int(planned): f"127.0.0.1:{port}" for planned, port in ports.items()}
        self.services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]
        (folder / "staged").mkdir()

    def _mounted(self, argv):
        mounts = {"/models": self.folder.with_name("model_repository"), "/staged": self.folder / "staged"}
        mounts |= {"/etc/migload": self.folder, "/tmp": self.folder}
        return [re.sub("|".join(mounts), lambda path: str(mounts[path[0]]), arg) for arg in argv]

    def start_triton(self, number):
        stage.main(*self._mounted(self.services[f"stage-{number}"]["command"][3:]))
        service, (argv, env) = self.services[f"triton-{number}-1cpu"], embedded_command()
        env = os.environ | env | service["environment"] | {"GATE": str(self.folder / "gate")}
        token = f"migload-router-{os.getpid()}-{number}-"
        argv += [*self._mounted(service["command"][1:]), f"--backend-config=shm-region-prefix-name={token}"]
        cleanup = ["sh", "-c", f"rm -f /dev/shm/{token}*"]
        child = Child(argv, env=env, log=self.folder / f"triton-{number}.log", cleanup=cleanup)
        self._stack.callback(child.stop, 0)
        return child

    def start_router(self):
        argv = [NGINX, *self._mounted(self.services["router"]["entrypoint"][1:])]
        self._stack.enter_context(Child(argv, env=os.environ, log=self.folder / "router.log"))

    def answered(self, *numbers):
        counts = []
        for number in numbers:
            with InferenceServerClient(self.urls[8001 + 10 * number]) as client:
                counts.append(client.get_inference_statistics("m").model_stats[0].inference_count)
        return np.array(counts)


def send(client, count, value=0.0):
    """The error of each request, or None, once it has ended."""
    futures = [Future() for _ in range(count)]
    for future in futures:
        inputs = request_inputs(INPUT=np.full(4, value, "float32"))
        client.async_infer(
            "m", inputs, lambda result, error, f=future: f.set_result(error), client_timeout=60
        )
    return futures


def errors(futures):
    return [error for future in futures if (error := future.result())]


@pytest.mark.slow
@needs_nginx
def test_the_router_keeps_the_weights_and_loses_only_a_dead_servers_requests_in_flight(deploy, models):
    python_model(models, "m", TENSORS, GATED_ECHO)
    python_model(models, "other", TENSORS, GATED_ECHO)
    workloads = [{"model": "m", "rate": 200, "inputs": {"INPUT": {"shape": [4]}}}]
    folder = deploy(WEIGHTED, "compose", workloads=workloads, duration="2s", warmup="0s", timeout="60s")
    with ExitStack() as stack:
        project = Project(folder, stack)
        tritons, urls = [project.start_triton(number) for number in range(3)], project.urls
        project.start_router()
        wait_until(lambda: all(listens(urls[port]) for port in (8000, 8010, 8020, ROUTED_GRPC)))
        assert http(urls[8009], "/")[0] == 204

        assert "3 servers" in migload("run", folder / "scenario.yaml", "--out", folder / "run").stdout
        summary, counts = json.loads((folder / "run/summary.json").read_text()), project.answered(0, 1, 2)
        result = summary["workloads"]["m"]
        assert (result["ok"], summary["origin"]["device"]) == (result["scheduled"], "cpu")
        assert counts.sum() > result["ok"] > 300
        assert counts / counts.sum() == pytest.approx(np.array([4, 2, 1]) / 7, abs=0.03)

        body = {"inputs": [{"name": "INPUT", "datatype": "FP32", "shape": [1], "data": [1]}]}
        assert {http(urls[ROUTED_HTTP], "/v2/models/m/infer", body)[0] for _ in range(14)} == {200}
        assert (project.answered(0, 1, 2) - counts).tolist() == [8, 4, 2]

        client = stack.enter_context(InferenceServerClient(urls[ROUTED_GRPC]))
        large = np.arange(1 << 20, dtype="float32")
        assert np.array_equal(client.infer("m", request_inputs(INPUT=large)).as_numpy("OUTPUT"), large)
        # Past nginx's default limits of 128 requests at once and 1,000 on a connection.
        assert errors(send(client, 1100)) == []

        # One server's counters would pass for the fleet's.
        with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
            client.get_inference_statistics("m")
        assert http(urls[ROUTED_HTTP], "/v2/repository/index", {"ready": True})[0] == 404
        for action in ("other/load", "m/unload"):
            assert "not allowed" in http(urls[8000], f"/v2/repository/models/{action}", {"parameters": {}})[1]
        assert http(urls[8000], "/v2/models/other/ready")[0] != 200

        in_flight = send(client, 7, -7)
        assert client.is_server_live()
        tritons[0].stop(0)
        (folder / "gate").touch()
        assert 0 < len(errors(in_flight)) <= 4
        counts = project.answered(1, 2)
        assert errors(send(client, 300)) == []
        assert (project.answered(1, 2) - counts) / 300 == pytest.approx([2 / 3, 1 / 3], abs=0.03)

        project.start_triton(0)
        wait_until(lambda: listens(urls[8000]))
        wait_until(lambda: errors(send(client, 7)) or project.answered(0)[0])
        counts = project.answered(0, 1, 2)
        assert errors(send(client, 280)) == []
        assert (project.answered(0, 1, 2) - counts) / 280 == pytest.approx(np.array([4, 2, 1]) / 7, abs=0.03)


def test_each_model_with_several_servers_gets_an_address_and_the_others_keep_theirs(deploy):
    layout = [
        {"slice": "3g", "models": ["a", "lone"]},
        {"slice": "2g", "models": ["a", "b"]},
        {"slice": "1g", "models": ["b"], "weight": 0.5, "servers": 2},
    ]
    workloads = [{"model": name, "rate": 1} for name in ("a", "b", "lone")]
    folder = deploy({"slices": layout, "count": 1}, "compose", workloads=workloads)
    assert weights(folder) == {"model-a": [3, 2], "model-b": [8, 1, 1], "model-lone": [1]}
    endpoints = load_scenario(folder / "scenario.yaml").endpoints
    assert [(e.url, e.models, [server.url[-4:] for server in e.behind]) for e in endpoints] == [
        ("127.0.0.1:12315", ("a",), ["8001", "8011"]),
        ("127.0.0.1:14447", ("b",), ["8011", "8021", "8031"]),
        ("127.0.0.1:8001", ("lone",), []),
    ]
    assert '"b": gRPC 127.0.0.1:14447, HTTP 127.0.0.1:14446' in (folder / "README.md").read_text()


def test_the_gpus_behind_a_router_count_for_power_and_cost(deploy):
    folder = deploy({"gpus": [{"count": 2, "slices": "4g+3g"}]}, "compose", "--devices", "2,5")
    scenario = load_scenario(folder / "scenario.yaml")
    assert (named_gpus(scenario), origin_of(scenario, None).device) == ([2, 5], "gpu")
    assert gpu_count(given_endpoints(scenario)) == 2
    on_cpu = load_scenario(deploy("2x1cpu", "compose", out="cpu") / "scenario.yaml")
    assert gpu_count(given_endpoints(on_cpu)) is None


def test_a_plans_fractional_weights_keep_their_shares(deploy):
    rates = [1234.56, 617.3, 33.3333, 0.01]
    (whole,) = weights(deploy([{"slice": "1g", "weight": rate} for rate in rates], "compose")).values()
    assert min(whole) == 1
    assert np.divide(whole, sum(whole)) == pytest.approx(np.divide(rates, sum(rates)), abs=0.001)


@needs_nginx
@pytest.mark.parametrize(
    ("routing", "directive"), [("least-outstanding", "least_conn;"), ("random", "random;")]
)
def test_nginx_accepts_each_routing_any_model_name_and_a_full_host(deploy, routing, directive):
    layout = {"gpus": [{"count": 8, "slices": "7x1g"}]}
    folder = deploy(layout, "compose", model='a"; } $b {', routing=routing)
    text = (folder / "router.conf").read_text()
    assert (text.count(directive), *weights(folder).values()) == (2, [1] * 56)
    (folder / "router.conf").write_text(re.sub(r"(listen \S+:)\d+", lambda m: f"{m[1]}{free_port()}", text))
    subprocess.run([NGINX, "-t", "-p", folder, "-e", "stderr", "-c", "router.conf"], check=True)


@pytest.mark.parametrize(
    ("workload", "config", "flags", "warning"),
    [
        ({"stream": True}, "", [], "a whole gRPC stream"),
        ({"sequences": {"length": 3}}, "", [], "of a sequence"),
        ({}, "sequence_batching {}", [], "of a sequence"),
        ({}, "", ["--no-router"], ""),
    ],
)
def test_without_a_router_the_scenario_splits_the_traffic(deploy, models, workload, config, flags, warning):
    python_model(models, "m", config, "")
    folder = deploy("4g+3g", "compose", *flags, workloads=[{"model": "m", "rate": 1} | workload])
    assert [e.weight for e in load_scenario(folder / "scenario.yaml").endpoints] == [4, 3]
    assert not (folder / "router.conf").exists()
    assert warning in (folder / "README.md").read_text()
