"""Servers on the stand-in's GPUs: what is warmed, what is refused, and what gets a warning."""

import json
import runpy
import shutil
import sys
from collections import defaultdict
from types import SimpleNamespace

import onnxruntime
import pytest
from onnx import TensorProto, helper

from migload.common.errors import BadInput, CannotMeasure
from migload.gpu.faults import GpuFault
from migload.run.options import RunOptions
from migload.run.testbed import open_testbed
from migload.scenario.files import build_scenario
from migload.serving import embedded, fleet_warnings, round_trip, slices
from migload.serving.fleet_warnings import fallback_warnings
from support.commands import ROOT
from support.triton import python_model, save_graph

CONFIG = """
    max_batch_size: 6
    input { name: "INPUT" data_type: TYPE_FP32 dims: -1 }
    output { name: "OUTPUT" data_type: TYPE_FP32 dims: -1 }
    dynamic_batching {}
"""
# It notes each batch, and fails those over its limit with the text in the file `error`.
SOURCE = """
    import os, pathlib
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            array, folder = requests[0].inputs()[0].as_numpy(), pathlib.Path({folder!r})
            with (folder / "batches").open("a") as file:
                print(os.getpid(), os.environ["OMP_NUM_THREADS"], *array.shape, file=file)
            if len(array) > {limit}:
                return [pb.InferenceResponse(error=pb.TritonError((folder / "error").read_text()))]
            return [pb.InferenceResponse([pb.Tensor("OUTPUT", array)])]
"""
NO_MEMORY = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 822083584"


@pytest.fixture
def bring_up(tmp_path, models, monkeypatch):
    monkeypatch.setattr("migload.run.testbed.IDLE_S", 0.1)

    def bring_up(layout, limit, processes=1):
        python_model(models, "m", CONFIG, SOURCE.format(folder=str(tmp_path), limit=limit))
        (tmp_path / "error").write_text(NO_MEMORY)
        workload = {"model": "m", "rate": 1, "batch": 2, "length": {"choice": [4, 8]}}
        content = {"workloads": [workload], "layouts": {"it": layout}, "server": {"launcher": "embedded"}}
        options = RunOptions(processes=processes)
        return open_testbed(build_scenario(content, tmp_path), "it", tmp_path / "logs", options)

    return bring_up


@pytest.mark.slow
def test_every_instance_meets_every_shape_before_a_run(host, bring_up, tmp_path, monkeypatch):
    for module in (slices, fleet_warnings):
        monkeypatch.setattr(module, "usable_cpus", lambda: [0, 1, 2, 3])
    with bring_up({"slice": "gpu", "instances": 2}, limit=4, processes=4) as testbed:
        crowded, too_large = testbed.fleet.warnings
    assert crowded.startswith("1 server and 4 load generators share 4 cores")
    assert "batch of 6 on gpu" in too_large
    assert too_large.endswith(GpuFault.NO_MEMORY.value)
    seen = defaultdict(set)
    for line in (tmp_path / "batches").read_text().splitlines():
        pid, threads, batch, length = map(int, line.split())
        assert threads == 3
        seen[pid] |= {(batch, length)} if batch <= 4 else set()
    assert list(seen.values()) == [{(2, 4), (2, 8), (4, 4), (4, 8)}] * 2


@pytest.mark.slow
def test_a_fault_of_the_gpu_is_not_blamed_on_the_request(bring_up, tmp_path):
    with bring_up("1cpu", limit=2) as testbed:
        larger = testbed.scenario.workloads[0].model_copy(update={"name": "larger", "batch": 4})
        scenario = testbed.scenario.model_copy(update={"workloads": (larger,)})
        for error, fault in (
            ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available", GpuFault.NO_KERNEL),
            ("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED ; GPU=0", GpuFault.CUDNN),
            (NO_MEMORY, GpuFault.NO_MEMORY),
        ):
            (tmp_path / "error").write_text(error)
            with pytest.raises(CannotMeasure) as raised:
                testbed.targets.probe(scenario)
            assert str(raised.value).endswith(f"{error}\n{fault.value}")
        (tmp_path / "error").write_text("indices element out of data bounds")
        with pytest.raises(BadInput):
            testbed.targets.probe(scenario)


@pytest.mark.slow
def test_a_triton_that_garbles_tensors_is_refused(tmp_path, monkeypatch):
    """This is the real stub without migload's fix, as a NumPy that the fix does not suit would leave it."""
    real = embedded.ensure_installed()
    copy = tmp_path / "server"
    shutil.copytree(real / "backends", copy / "backends")
    for name in ("bin", "caches"):
        (copy / name).symlink_to(real / name)
    (copy / "backends" / "python" / "migload_numpy2.py").write_text("def patch(utils): pass")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{real / 'lib'}:{real.parents[1] / 'nvidia_pytriton.libs'}")
    monkeypatch.setattr(embedded, "ensure_installed", lambda: copy)
    monkeypatch.setattr(embedded, "install_folder", lambda: tmp_path)
    with pytest.raises(CannotMeasure, match="garbles tensors with NumPy 2"):
        round_trip.ensure_round_trip()
    assert not list(tmp_path.glob("passed-*"))


def test_nodes_on_the_cpu_are_named_unless_they_work_out_shapes():
    nodes = {"m": [["Gather", "g"], ["Pad", "node_pad_3"], ["Resize", "up"]], "clean": [["Concat", "c"]]}
    log = "".join(f"migload.cpu_nodes {json.dumps({'model': m, 'nodes': n})}\n" for m, n in nodes.items())
    (warning,) = fallback_warnings(log + "2 Memcpy nodes are added to the graph main_graph", list(nodes))
    assert warning.startswith("Part of 'm' runs on the CPU")
    assert "for Pad 'node_pad_3' and Resize 'up'." in warning


def test_the_native_backends_log_shows_a_fall_back_too():
    copies = (
        "[W:onnxruntime:, transformer_memcpy.cc:74 ApplyImpl] 2 Memcpy nodes are added to the graph main\n"
    )
    named = (
        "[I:onnxruntime:, GetCapability] CUDA kernel not found in registries for Op type: Pad node name: p\n"
    )
    assert "--log-verbose=1" in "".join(fallback_warnings(copies, ["m"]))
    (warning,) = fallback_warnings(named + copies, ["m"])
    assert "no kernel for Pad 'p'." in warning
    assert not list(fallback_warnings("successfully loaded 'm'", ["m"]))


def test_the_embedded_backend_reports_what_onnx_runtime_left_on_the_cpu(tmp_path, monkeypatch, capsys):
    """ONNX Runtime is the real one, told that CUDA is there. It then leaves every node on the CPU."""

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers):
            super().__init__(path, options, providers=["CPUExecutionProvider"])
            self.get_providers = lambda: [providers[0][0]]
            assert providers[0][1] == {"cudnn_conv_algo_search": "HEURISTIC"}

    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xy")
    nodes = [helper.make_node("Neg", ["x"], ["n"], "flip"), helper.make_node("Sin", ["n"], ["y"], "wave")]
    save_graph(helper.make_graph(nodes, "m", [source], [result]), tmp_path / "model.onnx")
    monkeypatch.setitem(
        sys.modules, "triton_python_backend_utils", SimpleNamespace(get_model_dir=lambda: tmp_path)
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider", "CUDAExecutionProvider"]
    )
    backend = runpy.run_path(ROOT / "loadtest/migload/serving/backends/onnx_runtime.py")["TritonPythonModel"]
    config = {"name": "m", "input": [], "output": []}
    config["parameters"] = {"cudnn_conv_algo_search": {"string_value": "1"}}
    backend().initialize({"model_config": json.dumps(config), "model_instance_kind": "GPU"})
    (warning,) = fallback_warnings(capsys.readouterr().out, ["m"])
    assert warning.startswith("Part of 'm' runs on the CPU, as the GPU has no kernel for Sin 'wave'.")
