"""The real embedded Triton, and small models for it to serve."""

import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import psutil

from migload.models.entries import read_entries
from migload.scenario.layout import SliceSpec
from migload.serving.embedded import ensure_installed, stub_environment
from migload.serving.launchers import Embedded, Recipe
from migload.serving.layout import Slice
from migload.serving.server import Server
from migload.serving.staging import tuned_entries


@contextmanager
def triton(repository, models=None, args=(), http=False):
    """A ready server with `.url`, `.pid`, `.http_url` (if asked), `.kill()` and `.restart()`."""
    repository = Path(repository)
    models = list(models or sorted(entry.name for entry in repository.glob("[!.]*/")))
    entries = tuned_entries(read_entries(repository, models), SliceSpec(slice="1cpu"), cores=1)
    with tempfile.TemporaryDirectory() as logs:
        env = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
        where = Slice(SliceSpec(slice="1cpu"), "1cpu", 1, env=env)
        server = Server(
            "test", Recipe(Embedded(), entries, Path(logs, "triton.log"), where, args, http), models
        )
        try:
            server.launch()
            server.wait_ready()
            yield server
        finally:
            server.close()


def embedded_command():
    """The argv prefix and the environment that run the real binary, for stand-ins that pass on to it."""
    server = ensure_installed()
    argv = [str(server / "bin" / "tritonserver"), f"--backend-directory={server / 'backends'}"]
    return argv, stub_environment()


def python_model(repository, name, config_pbtxt, source):
    """A Python-backend model. `config_pbtxt` may leave the backend out."""
    folder = Path(repository, name)
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(textwrap.dedent(config_pbtxt))
    (folder / "1" / "model.py").write_text(textwrap.dedent(source))
    return folder


def onnx_model(repository, name, config=True):
    """OUTPUT = INPUT, both FP32[64], with dynamic batching up to 8."""
    from onnx import TensorProto, helper

    source, result = (
        helper.make_tensor_value_info(tensor, TensorProto.FLOAT, ["batch", 64])
        for tensor in ("INPUT", "OUTPUT")
    )
    graph = helper.make_graph([helper.make_node("Identity", ["INPUT"], ["OUTPUT"])], name, [source], [result])
    folder = Path(repository, name)
    save_graph(graph, folder / "1" / "model.onnx")
    if config:
        (folder / "config.pbtxt").write_text(
            'backend: "onnxruntime"\n'
            "max_batch_size: 8\n"
            'input { name: "INPUT" data_type: TYPE_FP32 dims: 64 }\n'
            'output { name: "OUTPUT" data_type: TYPE_FP32 dims: 64 }\n'
            "dynamic_batching {}\n"
        )
    return folder


def save_graph(graph, path):
    from onnx import helper

    path.parent.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    path.write_bytes(model.SerializeToString())
    return path


def echo_model(repository, name, more_config=""):
    """A Python-backend twin of `onnx_model`, which needs no CUDA even on a GPU slice."""
    config = f"""
        max_batch_size: 8
        input {{ name: "INPUT" data_type: TYPE_FP32 dims: 64 }}
        output {{ name: "OUTPUT" data_type: TYPE_FP32 dims: 64 }}
        {more_config}
    """
    source = """
        import triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                arrays = [request.inputs()[0].as_numpy() for request in requests]
                return [pb.InferenceResponse([pb.Tensor("OUTPUT", array)]) for array in arrays]
    """
    return python_model(repository, name, config, source)


def request_inputs(**arrays):
    from tritonclient.grpc import InferInput
    from tritonclient.utils import np_to_triton_dtype

    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def infer(url, model, **arrays):
    """One request through NVIDIA's own client. It returns the outputs by name."""
    from tritonclient.grpc import InferenceServerClient

    with InferenceServerClient(url) as client:
        result = client.infer(model, request_inputs(**arrays), client_timeout=60)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def leftovers(owner_pid):
    """The processes, shared memory and temporary folders of the servers that this process started."""
    mark = f"migload-{owner_pid}-"
    running = [p.pid for p in psutil.process_iter(["cmdline"]) if mark in " ".join(p.info["cmdline"] or ())]
    return running + [
        path for top in ("/dev/shm", tempfile.gettempdir()) for path in Path(top).glob(f"{mark}*")
    ]
