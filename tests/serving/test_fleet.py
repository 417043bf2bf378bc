"""Layouts on CPU slices and emulated slices, with real Triton servers."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from migload.common.errors import BadInput, CannotMeasure
from migload.common.processes import free_port
from migload.scenario.files import build_scenario, load_scenario
from migload.serving import server as server_module
from migload.serving.emulation import Emulation
from migload.serving.fleet import FleetOptions, preview_fleet
from support.commands import finish, start, wait_until
from support.triton import echo_model, infer, leftovers, onnx_model, python_model

ROW = np.arange(64, dtype="float32")[None]
EMULATION = Emulation("a100-80gb", lambda model, name, count, _: {1: 0.02 * count, 5: 0.06 * count})


def config_of(server, model="m"):
    with InferenceServerClient(server.url) as client:
        return client.get_model_config(model).config


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_slice_gets_its_own_core_and_settings_on_loopback(fleet_of, models):
    before = (path := onnx_model(models, "m") / "config.pbtxt").read_text()
    tuned = {"slice": "1cpu", "max_batch": 2, "queue_delay": "3ms", "instances": 2, "weight": 5}
    with fleet_of(["1cpu", tuned]) as fleet:
        first, second = fleet.servers
        assert (fleet.device, first.launcher, first.where.server_weight, second.where.server_weight) == (
            "cpu",
            "embedded",
            1,
            5,
        )
        assert first.where.cpus != second.where.cpus
        for server in fleet.servers:
            threads = [thread.id for pid in server.pids() for thread in psutil.Process(pid).threads()]
            assert {frozenset(os.sched_getaffinity(thread)) for thread in threads} == {
                frozenset(server.where.cpus)
            }
            listening = [
                c.laddr for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"
            ]
            assert [f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in listening] == [server.url]
            np.testing.assert_array_equal(infer(server.url, "m", INPUT=ROW)["OUTPUT"], ROW)
        settings = [
            (c.max_batch_size, c.dynamic_batching.max_queue_delay_microseconds, c.instance_group[0].count)
            for c in map(config_of, fleet.servers)
        ]
        assert settings == [(8, 0, 1), (2, 3000, 2)]
        assert len(fleet.pids()) == 2 + 3
    assert path.read_text() == before


@pytest.mark.slow
def test_emulated_slices_hold_a_batch_for_its_interpolated_time(fleet_of):
    layout = [{"slice": "3g", "instances": 2}, {"slice": "1g", "max_batch": 4}]
    with fleet_of(layout, FleetOptions(factory=EMULATION)) as fleet:
        assert [(s.where.name, s.where.start, s.where.server_weight) for s in fleet.servers] == [
            ("3g.40gb", 4, 3),
            ("1g.10gb", 0, 1),
        ]
        assert (fleet.gpus, [config_of(s).max_batch_size for s in fleet.servers]) == ([], [5, 4])
        for server, hold_s in zip(fleet.servers, (0.08, 0.04), strict=True):
            for _ in range(5):
                infer(server.url, "m", INPUT=np.zeros((3, 16), "float32"))
            with InferenceServerClient(server.url) as client:
                (stats,) = client.get_inference_statistics("m").model_stats[0].batch_stats
            assert stats.batch_size == 3
            assert stats.compute_infer.ns / stats.compute_infer.count / 1e9 > hold_s - 0.001


@pytest.mark.slow
def test_a_server_comes_back_on_its_port_and_a_crash_is_told_from_a_stop(fleet_of):
    with fleet_of("1g", FleetOptions(factory=EMULATION)) as fleet:
        (server,), feed = fleet.servers, {"INPUT": ROW[:, :16]}
        url = server.url
        assert server.failure() is None
        server.kill()
        assert "stopped by migload" in server.failure()
        with pytest.raises(InferenceServerException):
            infer(url, "m", **feed)
        with ThreadPoolExecutor() as pool:
            pool.submit(server.restart).result()
        assert (server.url, server.failure()) == (url, None)
        os.kill(server.pid, signal.SIGKILL)
        assert "signal 9" in wait_until(server.failure)
    with pytest.raises(CannotMeasure, match="shut down"):
        server.restart()


@pytest.mark.slow
def test_a_port_that_someone_took_first_is_swapped_unless_the_user_chose_it(fleet_of, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = squatter.getsockname()[1]
        ports = iter([taken])
        monkeypatch.setattr(server_module, "free_port", lambda: next(ports, None) or free_port())
        with fleet_of("1g", FleetOptions(factory=EMULATION)) as fleet:
            assert fleet.servers[0].url != f"127.0.0.1:{taken}"
            assert config_of(fleet.servers[0]).backend == "emulated"
        options = FleetOptions(factory=EMULATION, first_port=taken)
        with pytest.raises(CannotMeasure, match=f"Port {taken} is taken"), fleet_of("1g", options):
            pass


def break_graph(models):
    (onnx_model(models, "m") / "1/model.onnx").write_text("not a graph")


def rename_input(models):
    path = onnx_model(models, "m") / "config.pbtxt"
    path.write_text(path.read_text().replace('"INPUT"', '"IN"'))


def break_import(models):
    python_model(models, "m", "", "import no_such_package")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (break_graph, "Protobuf parsing failed"),
        (rename_input, r"has the input 'IN', but the model has \['INPUT'\]"),
        (break_import, "No module named 'no_such_package'"),
    ],
)
def test_a_model_that_fails_to_load_shows_the_cause_from_the_log(fleet_of, models, spoil, cause):
    spoil(models)
    with pytest.raises(CannotMeasure, match=f"'m' did not load: .*{cause}.*\nIts log is /"), fleet_of("1cpu"):
        pass


def test_an_unknown_server_argument_is_shown(fleet_of, models):
    echo_model(models, "m")
    with (
        pytest.raises(CannotMeasure, match="--no-such-flag"),
        fleet_of("1cpu", server={"args": "--no-such-flag"}),
    ):
        pass


@pytest.mark.slow
def test_ctrl_c_during_a_slow_load_leaves_nothing(fleet_of, models, tmp_path):
    mark, others = tmp_path / "loading", set(leftovers(os.getpid()))
    python_model(models, "m", "", f"import time; open({str(mark)!r}, 'w').close(); time.sleep(200)")
    threading.Thread(target=lambda: wait_until(mark.exists) and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt), fleet_of("1cpu"):
        pass
    wait_until(lambda: set(leftovers(os.getpid())) <= others)


@pytest.mark.parametrize(
    ("layout", "keys", "error", "message"),
    [
        ("9000cpu", {}, BadInput, "need 9000 cores"),
        ("2x4g.40gb", {}, BadInput, "does not fit"),
        ("7x1g.10gb", {}, CannotMeasure, "needs a GPU.*2x1cpu"),
        (None, {"devices": [0]}, CannotMeasure, "needs a GPU"),
        ({"slice": "1cpu", "servers": 999}, {}, BadInput, "at most 256"),
        ({"slice": "1cpu", "models": ["m", "../m"]}, {}, BadInput, "cannot name a model's folder"),
        ("1cpu", {"server": {"args": ["--grpc-port=1"]}}, BadInput, "must set --grpc-port itself"),
        (
            {"slice": "1cpu", "models": ["m", "trt"]},
            {},
            CannotMeasure,
            "'trt' needs Triton's tensorrt backend",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_export(
    fleet_of, models, monkeypatch, layout, keys, error, message
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (models / "trt").mkdir(parents=True)
    (models / "trt/config.pbtxt").write_text('platform: "tensorrt_plan"')
    with pytest.raises(error, match=message), fleet_of(layout, models={"m": "resnet18"}, **keys):
        pass
    assert not (models / "m").exists()


def test_emulation_does_not_extrapolate(fleet_of):
    with (
        pytest.raises(BadInput, match="up to a batch of 5"),
        fleet_of({"slice": "1g", "max_batch": 6}, FleetOptions(factory=EMULATION)),
    ):
        pass


def test_a_dry_run_exports_and_starts_nothing(tmp_path):
    content = {"workloads": [{"model": "m", "rate": 1}], "models": {"m": "vit"}, "layouts": {"it": "1cpu"}}
    scenario = build_scenario(content | {"server": {"launcher": "embedded"}}, tmp_path)
    assert preview_fleet(scenario, "it", FleetOptions()) == [
        "No GPU would change: this runs on the CPU, as 1cpu."
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def serving(tmp_path, models):
    """`migload serve` with no layout and no GPU, once it is ready."""
    echo_model(models, "m")
    (tmp_path / "s.yaml").write_text("workloads: [{model: m, rate: 5}]")
    process = start(
        "migload", "serve", "s.yaml", "--out", "up", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    try:
        lines = []
        while not lines or "Ready" not in lines[-1]:
            lines.append(process.stdout.readline())
            assert lines[-1], process.stderr.read()
        process.printed = "".join(lines)
        yield process
    finally:
        process.kill()
    wait_until(lambda: not leftovers(process.pid), 20)


@pytest.mark.slow
def test_serve_answers_by_grpc_and_http_until_ctrl_c(serving, tmp_path):
    (endpoint,) = load_scenario(tmp_path / "up/scenario.yaml").endpoints
    np.testing.assert_array_equal(infer(endpoint.url, "m", INPUT=ROW)["OUTPUT"], ROW)
    http_url = next(word for word in serving.printed.split() if word.startswith("http://"))
    assert build_opener(ProxyHandler({})).open(f"{http_url}/v2/models/m/ready").status == 200
    os.killpg(serving.pid, signal.SIGINT)
    assert finish(serving).returncode == 0
    assert not leftovers(serving.pid)
    assert "successfully loaded 'm'" in (tmp_path / f"up/triton-{endpoint.name}.log").read_text()


@pytest.mark.slow
def test_kill_9_of_the_owner_leaves_no_server_stub_or_shared_memory(serving):
    started = psutil.Process(serving.pid).children(recursive=True)
    (stub,) = [process for process in started if process.name().startswith("triton_python")]
    assert stub.pid in leftovers(serving.pid)
    # The regions are in use but have no name, so none would remain were every process killed at once.
    regions = [line for line in Path(f"/proc/{stub.pid}/maps").read_text().splitlines() if "/dev/shm" in line]
    assert regions
    assert all(region.endswith("(deleted)") for region in regions)
    serving.kill()
    wait_until(lambda: not leftovers(serving.pid), 20)
