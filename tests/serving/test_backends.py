"""What the embedded Triton serves, checked value by value through NVIDIA's own client."""

import queue
from functools import partial

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from support.commands import wait_until
from support.triton import echo_model, infer, onnx_model, python_model, request_inputs, save_graph, triton

pytestmark = pytest.mark.slow

TYPES = {
    "flags": TensorProto.BOOL,
    "bytes": TensorProto.UINT8,
    "ids": TensorProto.INT64,
    "half": TensorProto.FLOAT16,
    "floats": TensorProto.FLOAT,
    "words": TensorProto.STRING,
}
STREAMING = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        total = 0

        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for value in pb.get_input_tensor_by_name(request, "INPUT").as_numpy():
                    self.total += value
                    sender.send(pb.InferenceResponse([pb.Tensor("OUTPUT", np.array([self.total], "int32"))]))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def ensemble(repository):
    (repository / "chain").mkdir()
    steps = [("echo", "INPUT", "middle"), ("batched", "middle", "OUTPUT")]
    (repository / "chain/config.pbtxt").write_text(
        'platform: "ensemble" max_batch_size: 8\n'
        'input { name: "INPUT" data_type: TYPE_FP32 dims: 64 }\n'
        'output { name: "OUTPUT" data_type: TYPE_FP32 dims: 64 }\n'
        "ensemble_scheduling {"
        + "".join(
            f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "INPUT" value: "{source}" }} '
            f'output_map {{ key: "OUTPUT" value: "{result}" }} }}'
            for model, source, result in steps
        )
        + "}"
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models with space")
    config = onnx_model(folder, "batched") / "config.pbtxt"
    config.write_text(config.read_text().replace("{}", "{ max_queue_delay_microseconds: 60000000 }"))
    config = onnx_model(folder, "unbatched") / "config.pbtxt"
    config.write_text(config.read_text().replace("dynamic_batching {}", ""))
    sides = [
        [
            helper.make_tensor_value_info(name + end, kind, ["n", f"{name}_length"])
            for name, kind in TYPES.items()
        ]
        for end in ("", "_out")
    ]
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in TYPES]
    save_graph(helper.make_graph(nodes, "types", *sides), folder / "types/1/model.onnx")
    table = helper.make_tensor("table", TensorProto.FLOAT, [3], [10, 20, 30])
    index = helper.make_tensor_value_info("index", TensorProto.INT64, ["n"])
    value = helper.make_tensor_value_info("value", TensorProto.FLOAT, ["n"])
    node = helper.make_node("Gather", ["table", "index"], ["value"])
    save_graph(helper.make_graph([node], "lookup", [index], [value], [table]), folder / "lookup/7/model.onnx")
    echo_model(folder, "echo")
    ensemble(folder)
    config = """
        input { name: "INPUT" data_type: TYPE_INT32 dims: -1 }
        output { name: "OUTPUT" data_type: TYPE_INT32 dims: 1 }
        model_transaction_policy { decoupled: true }
        sequence_batching { oldest { max_candidate_sequences: 2 } }
    """
    python_model(folder, "streaming", config, STREAMING)
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with triton(repository, ["chain", "unbatched", "types", "lookup", "streaming"]) as server:
        yield server


@pytest.fixture
def client(server):
    with InferenceServerClient(server.url) as client:
        yield client


def test_requests_are_joined_into_one_batch_and_each_gets_its_own_rows(client):
    arrays = [np.random.default_rng(rows).random((rows, 64), "float32") for rows in (1, 3, 4)]
    before = client.get_inference_statistics("batched").model_stats[0].execution_count
    answers = [queue.Queue() for _ in arrays]
    for array, answer in zip(arrays, answers, strict=True):
        callback = partial(lambda to, result, error: to.put(error or result), answer)
        client.async_infer("batched", request_inputs(INPUT=array), callback)
    for array, answer in zip(arrays, answers, strict=True):
        np.testing.assert_array_equal(answer.get(timeout=30).as_numpy("OUTPUT"), array)
    wait_until(
        lambda: client.get_inference_statistics("batched").model_stats[0].execution_count == before + 1, 10
    )


def test_every_type_arrives_and_returns_intact_even_when_shared_memory_must_grow(server):
    random = np.random.default_rng(0)
    arrays = {
        "flags": random.random((2, 9)) > 0.5,
        "bytes": random.integers(0, 255, (2, 5), "uint8"),
        "ids": random.integers(-(2**60), 2**60, (2, 7)),
        "half": random.random((2, 3)).astype("float16"),
        "floats": random.random((2, 1_500_000), "float32"),
        "words": np.array([[b"", "\N{SNOWMAN}".encode()], [b"two words", b"x" * 300]], dtype=object),
    }
    outputs = infer(server.url, "types", **arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(outputs[f"{name}_out"], array, strict=True)


def test_a_model_with_no_config_is_completed_as_the_native_backend_would(client):
    config = client.get_model_config("types").config
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == (
        "onnxruntime",
        4,
        True,
    )
    assert {tensor.name: list(tensor.dims) for tensor in config.input} == {name: [-1] for name in TYPES}


def test_a_config_that_declares_its_tensors_gets_no_batcher_that_it_did_not_ask_for(client):
    config = client.get_model_config("unbatched").config
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (8, False)


@pytest.mark.parametrize("left_out", ["", " dims: 64"])
def test_only_a_config_that_lacks_something_waits_to_be_completed(tmp_path, left_out):
    config = onnx_model(tmp_path, "m") / "config.pbtxt"
    config.write_text(config.read_text().replace(left_out, "", 1))
    with triton(tmp_path) as server, InferenceServerClient(server.url) as client:
        assert client.get_model_config("m").config.input[0].dims == [64]
        assert ("--disable-auto-complete-config" in psutil.Process(server.pid).cmdline()) == (not left_out)


def test_a_request_that_the_graph_refuses_gets_an_error_and_the_model_lives_on(server):
    with pytest.raises(InferenceServerException, match=r"ONNX Runtime: .*out of data bounds"):
        infer(server.url, "lookup", index=np.array([[3]]))
    assert infer(server.url, "lookup", index=np.array([[2], [0]]))["value"].tolist() == [[30], [10]]


def test_an_ensemble_brings_its_python_and_onnx_members(server):
    array = np.random.default_rng(1).random((8, 64), "float32")
    np.testing.assert_array_equal(infer(server.url, "chain", INPUT=array)["OUTPUT"], array)


def test_a_decoupled_sequence_model_streams_its_responses(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for step, values in enumerate([[1, 2], [4]]):
        inputs = request_inputs(INPUT=np.array(values, "int32"))
        client.async_stream_infer(
            "streaming", inputs, sequence_id=5, sequence_start=not step, sequence_end=bool(step)
        )
    assert [answers.get(timeout=30).as_numpy("OUTPUT")[0] for _ in range(3)] == [1, 3, 7]


def test_serving_leaves_the_users_repository_as_it_was(server, repository):
    assert sorted(str(path.relative_to(repository)) for path in repository.glob("[ect]*/**/*")) == [
        "chain/config.pbtxt",
        "echo/1",
        "echo/1/model.py",
        "echo/config.pbtxt",
        "types/1",
        "types/1/model.onnx",
    ]
