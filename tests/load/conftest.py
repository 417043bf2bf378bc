"""One real Triton with a model of each kind."""

import pytest

from support.triton import onnx_model, python_model, triton

DATATYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BF16 STRING".split()  # noqa: SIM905

MODEL = """
import time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()

def answer(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, np.asarray(value)) for name, value in outputs.items()])

def refuse(why):
    return pb.InferenceResponse(error=pb.TritonError(why))

state = {{}}
SEEN = {seen!r}

def serve(request):
{body}

class TritonPythonModel:
    def execute(self, requests):
        responses = [serve(request) for request in requests]
        return None if responses[0] is None else responses
"""


def tensors(side, datatype, dims, *names, extra=""):
    return "".join(
        f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {extra} }}\n' for name in names
    )


ZERO = "    return answer(OUT=np.zeros(1, np.float32))"
OUT = tensors("output", "FP32", [1], "OUT")
MODELS = {
    "types": ("".join(tensors("input", kind, [2, -1], kind) for kind in DATATYPES) + OUT, ZERO),
    "tokens": (
        "max_batch_size: 4\n"
        + tensors("input", "INT64", [-1], "ids", "attention_mask")
        + tensors("input", "FP32", [1], "extra", extra="optional: true")
        + tensors("output", "INT64", [-1], "echo"),
        """
    ids, mask = get(request, "ids"), get(request, "attention_mask")
    if ids.shape != mask.shape or not mask.all() or ids.max(initial=0) >= 1000:
        return refuse("index out of range")
    with open(SEEN, "a") as seen:
        print(*ids.shape, int(get(request, "extra") is not None), file=seen)
    return answer(echo=ids)""",
    ),
    "m": (
        tensors("input", "FP32", [-1], "INPUT")
        + tensors("output", "FP32", [-1], "OUTPUT")
        + "max_batch_size: 8",
        """
    values = get(request, "INPUT")
    time.sleep(max(0, float(values.flat[0]) - 1))
    return answer(OUTPUT=values)""",
    ),
    "words": (
        tensors("input", "FP32", [1], "IN") + OUT + "model_transaction_policy { decoupled: true }",
        """
    sender = request.get_response_sender()
    state["calls"] = state.get("calls", 0) + 1
    for pause in (0.01, 0.03, 0.01):
        time.sleep(pause)
        sender.send(answer(OUT=np.zeros(1, np.float32)))
    failing = get(request, "IN")[0] == -1 and state["calls"] % 2 == 0
    state["calls"] *= int(get(request, "IN")[0] == -1)
    sender.send(refuse("out of words") if failing else None, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)""",
    ),
    "counter": (
        tensors("input", "FP32", [1], "IN")
        + OUT
        + "max_batch_size: 8 sequence_batching { oldest { max_candidate_sequences: 64 } }",
        """
    with open(SEEN, "a") as seen:
        print(request.correlation_id(), request.flags(), file=seen)
    return answer(OUT=np.zeros((1, 1), np.float32))""",
    ),
}
MODELS["full"] = (
    MODELS["m"][0] + " dynamic_batching { default_queue_policy { max_queue_size: 2 } }",
    MODELS["m"][1],
)
ENSEMBLE = (
    'platform: "ensemble" max_batch_size: 8\n'
    + tensors("input", "FP32", [64], "IN")
    + tensors("output", "FP32", [64], "OUT")
    + """ensemble_scheduling {
      step { model_name: "member" model_version: -1
             input_map { key: "INPUT" value: "IN" } output_map { key: "OUTPUT" value: "OUT" } }
    }"""
)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    repository = tmp_path_factory.mktemp("zoo")
    for name, (config, body) in MODELS.items():
        python_model(repository, name, config, MODEL.format(body=body, seen=str(repository / "seen")))
    onnx_model(repository, "member")
    (repository / "chain" / "1").mkdir(parents=True)
    (repository / "chain" / "config.pbtxt").write_text(ENSEMBLE)
    with triton(repository, http=True) as server:
        server.repository = repository
        yield server


@pytest.fixture
def seen(zoo):
    """What the models noted of their requests during this test, as rows of integers."""
    (path := zoo.repository / "seen").write_text("")
    return lambda: [tuple(map(int, line.split())) for line in path.read_text().splitlines()]
