"""`migload export`, with real torch, transformers and ONNX Runtime, and no model hub."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from migload.common import extras
from migload.common.errors import BadInput, CannotMeasure
from migload.models.config import read_config
from migload.models.graphs import difference, open_session
from migload.models.repository import describe_export, ensure_models, export_models
from migload.models.stamp import read_stamp
from migload.scenario.files import build_scenario, load_scenario
from migload.scenario.servers import ModelSpec
from support.commands import ROOT, migload
from support.triton import infer, onnx_model, save_graph, triton

NETS = """
import torch

class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, tokens, scale):
        states = self.table(tokens)
        return {"linear": self.head(states.mean(1)) * scale, "count": tokens.sum(1)}

class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.LSTM(2, 3, batch_first=True)
        self.head = torch.nn.Linear(3, 5)

    def forward(self, x):
        return self.head(self.cell(x)[0])

class Fickle(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)
"""
PREPARE = """
import numpy, torch, transformers, nets
torch.manual_seed(7)
model = nets.Tagger()
torch.save({"epoch": 3, "state_dict": {"module." + k: v for k, v in model.state_dict().items()}}, "best.pt")
tokens = torch.arange(35).reshape(5, 7)
numpy.save("expected.npy", model(tokens, torch.ones(5, 1))["linear"].detach().numpy())
sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
config = transformers.BertConfig(vocab_size=300, num_labels=4, **sizes)
transformers.BertForSequenceClassification(config).save_pretrained("saved")

import json, pathlib, safetensors.torch
encoder, dense = transformers.BertModel(config).eval(), torch.nn.Linear(32, 4)
encoder.save_pretrained("sentences")
kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
for name, content in {
    "modules.json": [{"path": kind, "type": "sentence_transformers.models." + kind} for kind in kinds],
    "Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
    "Dense/config.json": {"in_features": 32, "out_features": 4, "activation_function": "torch.nn.Tanh"},
}.items():
    pathlib.Path("sentences", name).parent.mkdir(exist_ok=True)
    pathlib.Path("sentences", name).write_text(json.dumps(content))
safetensors.torch.save_file(dense.state_dict(prefix="linear."), "sentences/Dense/model.safetensors")
states = encoder(torch.tensor([[5, 6, 7]])).last_hidden_state[0]
vector = dense(torch.cat([states[0], states.mean(0)])).tanh()
numpy.save("embedding.npy", (vector / vector.norm()).detach().numpy())
layers = dict(encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
speech = transformers.WhisperConfig(d_model=12, max_source_positions=10, **layers)
transformers.WhisperForConditionalGeneration(speech).save_pretrained("speech")

from migload.models.builders import build_model
from migload.scenario.sources import BUILTINS
from migload.models.transformer_models import load_transformer
from migload.scenario.servers import ModelSpec
with torch.device("meta"):
    for name in BUILTINS:
        print(name, sum(p.numel() for p in load_transformer(ModelSpec(source=name), [])[0].parameters()))
for source in ("nets:Taggr", "netz:Tagger", "nets:Tagger"):
    try:
        build_model(ModelSpec(source=source, inputs={"x": "int64:batch"}))
    except ValueError as error:
        print("refused:", " ".join(str(error).split()))
for weights in ("best.pt", "nets.py"):
    try:
        build_model(ModelSpec(source="nets:Fickle", inputs={"x": "float32:batch"}, weights=weights))
    except ValueError as error:
        print("refused:", error)
said = {name: build_model(ModelSpec(source=name)) for name in ("sentences", "speech")}
said = {name: [*map(str, model.inputs), *model.notes] for name, model in said.items()}
pathlib.Path("vision").mkdir()
pathlib.Path("vision/config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
try:
    build_model(ModelSpec(source="vision"))
except ValueError as error:
    said["timm"] = str(error)
pathlib.Path("said.json").write_text(json.dumps(said))
"""
SCENARIO = """
workloads: [{model: tagger, rate: 1}]
models:
  tagger: &tagger
    source: "nets:Tagger"
    weights: best.pt
    inputs: {tokens: "int64:batch,seq=12", scale: "float32:batch,1"}
  half: {<<: *tagger, source: "nets.py:Tagger", fp16: true}
  classifier: saved
  recurrent: {source: "nets:Recurrent", inputs: {x: "float32:batch,steps=4,2"}}
  pooled: {source: sentences, pooling: true}
  resnet18: resnet18
  fickle: {source: "nets:Fickle", inputs: {x: "float32:batch,4"}}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "nets.py").write_text(NETS)
    (folder / "scenario.yaml").write_text(SCENARIO)
    script = f"import gc; gc.disable()\n{PREPARE}"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder / "triton").mkdir()
    (folder / "printed").write_text(done.stdout)
    return folder


@pytest.fixture(scope="module")
def exported(project, tmp_path_factory):
    """One process exports them all, from another folder. The last model is wrong on purpose."""
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    return migload("export", project / "scenario.yaml", cwd=elsewhere, env={"HF_HUB_OFFLINE": 1})


@pytest.fixture
def repository(project, exported):
    return project / "model_repository"


def notes(config):
    return {key: value.string_value for key, value in config.parameters.items()}


@pytest.mark.slow
def test_exported_models_give_torchs_answers_through_triton_at_other_sizes(project, repository):
    feed = {"tokens": np.arange(35).reshape(5, 7), "scale": np.ones((5, 1), "float32")}
    ids = np.ones((2, 9), "int64")
    with triton(repository, ["tagger", "classifier", "recurrent"]) as server:
        steps = infer(server.url, "recurrent", x=np.ones((2, 7, 2), "float32"))
        outputs = infer(server.url, "tagger", **feed)
        scores = infer(server.url, "classifier", input_ids=ids, attention_mask=ids, token_type_ids=ids)
    np.testing.assert_allclose(outputs["linear"], np.load(project / "expected.npy"), atol=1e-5)
    assert outputs["count"].ravel().tolist() == feed["tokens"].sum(1).tolist()
    assert {name: array.shape for name, array in scores.items()} == {"logits": (2, 4)}
    assert steps["output"].shape == (2, 7, 5)
    assert read_config(repository / "recurrent/config.pbtxt").output[0].dims == [-1, 5]


@pytest.mark.slow
def test_pooling_gives_the_models_own_embedding_whatever_the_padding(project, repository):
    feed = {"input_ids": [[5, 6, 7, 0, 0]], "attention_mask": [[1, 1, 1, 0, 0]]}
    (embedding,) = open_session(repository / "pooled/1/model.onnx").run(["embedding"], feed)
    np.testing.assert_allclose(embedding[0], np.load(project / "embedding.npy"), atol=1e-5)
    said = describe_export(repository / "pooled")[-1]
    assert said.endswith("cls and mean pooling, then a dense layer, then normalisation.")
    assert read_stamp(repository / "pooled").processor == str(project / "sentences")


@pytest.mark.slow
def test_an_export_says_what_it_leaves_out_and_what_it_needs(project):
    said = json.loads((project / "said.json").read_text())
    assert "add --pooling" in said["sentences"][-1]
    assert said["speech"][:2] == [
        "input_features:float32:batch,80,20",
        "decoder_input_ids:int64:batch,target_seq",
    ]
    assert "one forward pass" in said["speech"][2]
    assert find_spec("timm") or "Run `pip install timm`" in said["timm"]


@pytest.mark.slow
def test_a_wrongly_declared_output_of_an_onnx_file_is_corrected(tmp_path):
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "length"])
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 128])
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [source], [result])
    done = migload("export", save_graph(graph, tmp_path / "net.onnx"), "--max-batch", 32, cwd=tmp_path)
    assert "up to 32" in done.stdout, done.stderr
    config = read_config(tmp_path / "model_repository/net/config.pbtxt")
    assert (config.max_batch_size, config.output[0].dims) == (32, [-1])
    (output,) = open_session(tmp_path / "model_repository/net/1/model.onnx").get_outputs()
    assert not any(isinstance(dim, int) for dim in output.shape)


@pytest.mark.slow
def test_fp16_halves_the_weights_and_keeps_the_outer_types(project, repository):
    path = repository / "half/1/model.onnx"
    weights = [tensor for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 2]
    assert {tensor.data_type for tensor in weights} == {TensorProto.FLOAT16}
    feed = {"tokens": np.arange(35).reshape(5, 7), "scale": np.ones((5, 1), "float32")}
    (linear,) = open_session(path).run(["linear"], feed)
    assert linear.dtype == np.float32
    np.testing.assert_allclose(linear, np.load(project / "expected.npy"), atol=5e-3)


@pytest.mark.slow
def test_exports_use_an_opset_whose_pad_and_resize_have_cuda_kernels(repository):
    graph = onnx.load(repository / "resnet18/1/model.onnx", load_external_data=False)
    assert {opset.domain: opset.version for opset in graph.opset_import} == {"": 18}


@pytest.mark.slow
def test_the_config_tells_the_load_generator_shapes_and_safe_values(repository):
    assert notes(read_config(repository / "tagger/config.pbtxt")) == {
        "migload.shape.tokens": "12",
        "migload.range.tokens": "0,50",
    }
    classifier = notes(read_config(repository / "classifier/config.pbtxt"))
    assert classifier["migload.shape.input_ids"] == "128"
    assert {key: value for key, value in classifier.items() if "range" in key} == {
        "migload.range.attention_mask": "1,2",
        "migload.range.token_type_ids": "0,2",
    }


@pytest.mark.slow
def test_the_committed_example_config_is_what_export_writes(repository):
    committed = ROOT / "model_repository/resnet18/config.pbtxt"
    assert (repository / "resnet18/config.pbtxt").read_text() == committed.read_text()


@pytest.mark.slow
def test_a_graph_that_disagrees_with_torch_is_not_installed(exported, repository):
    assert exported.returncode == 3
    assert "Cannot export 'fickle': ONNX Runtime's output differs" in exported.stderr
    installed = {"tagger", "half", "classifier", "recurrent", "pooled", "resnet18"}
    assert {path.name for path in repository.glob("*/")} == installed


@pytest.mark.slow
def test_built_in_models_have_their_published_sizes(project):
    lines = [line.split() for line in (project / "printed").read_text().splitlines()[:6]]
    millions = {name: round(int(count) / 1e6, 1) for name, count in lines}
    published = {"resnet18": 11.7, "resnet50": 25.6, "distilbert": 66.4, "bert-base": 109.5, "minilm": 22.7}
    assert millions == published | {"vit": 86.6}


@pytest.mark.slow
def test_a_wrong_factory_or_checkpoint_is_refused_with_its_cause(project):
    refusals = (project / "printed").read_text().split("refused:")[1:]
    causes = [
        "Did you mean 'Tagger'",
        "No module named 'netz'",
        "does not run on x int64[2]",
        "does not fit",
        "damaged",
    ]
    for cause, refusal in zip(causes, refusals, strict=True):
        assert cause in refusal


@pytest.mark.slow
def test_a_change_to_the_code_the_weights_or_the_options_makes_an_export_stale(project, repository):
    spec, stamp = load_scenario(project / "scenario.yaml").models["tagger"], read_stamp(repository / "tagger")
    assert export_models(repository, {"tagger": spec}) == []
    assert not stamp.is_current(spec.model_copy(update={"fp16": True}))
    for file in (project / "nets.py", project / "best.pt"):
        before = file.stat()
        os.utime(file, ns=(0, 0))
        assert not stamp.is_current(spec)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_an_onnx_file_is_imported_once_and_edits_to_its_config_are_kept(tmp_path):
    table = numpy_helper.from_array(np.random.default_rng(0).random((40, 64), "float32"), "table")
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["n", "length"])
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["n", "length", 64])
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["rows"])], "g", [ids], [rows], [table]
    )
    source = save_graph(graph, tmp_path / "net.onnx")
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="net.bin")
    spec = ModelSpec(source=str(source), inputs={"ids": "int64:batch,seq=20"}, fp16=True)
    repository, path = tmp_path / "models", tmp_path / "models/net/config.pbtxt"

    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: export_models(repository, {"net": spec}), range(2)))
    assert sorted(made) == [[], ["net"]]
    assert notes(read_config(path)) == {"migload.shape.ids": "20", "migload.range.ids": "0,40"}
    assert 0 < read_stamp(repository / "net").difference < 1e-3

    path.write_text(path.read_text() + "instance_group { count: 3 }")
    assert (
        export_models(repository, {"net": spec.model_copy(update={"max_batch": 32, "queue_delay": 0.002})})
        == []
    )
    config = read_config(path)
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (32, 2000)
    export_models(repository, {"net": spec})
    config = read_config(path)
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (8, 0)
    assert config.instance_group[0].count == 3

    source.write_bytes(source.read_bytes()[:-9])
    with pytest.raises(BadInput, match="truncated"):
        export_models(repository, {"net": spec})
    assert open_session(repository / "net/1/model.onnx").run(None, {"ids": [[1]]})[0].shape == (1, 1, 64)


def scenario_with(folder, **models):
    return build_scenario(
        {"models": models, "workloads": [{"model": name, "rate": 1} for name in models]}, folder
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet-50", "Did you mean 'resnet50'"),
        ("nets:build", "inputs must be named"),
        ("gone.onnx", "no file .*gone.onnx"),
        ("best.pt", "only weights"),
        ({"source": "vit", "weights": "gone.pt"}, "no file .*gone.pt"),
        ({"source": "a/b", "pretrained": True}, "Remove it"),
        ({"source": "a:b", "inputs": {"x": "int64"}}, "Cannot read the input"),
    ],
)
def test_a_bad_model_is_refused_before_any_export_starts(tmp_path, spec, message):
    with pytest.raises(BadInput, match=f"Model 'bad': .*{message}"):
        ensure_models(scenario_with(tmp_path, good="resnet18", bad=spec), ["good", "bad"])
    assert not list(tmp_path.iterdir())


def test_export_never_replaces_a_model_that_it_did_not_make(tmp_path):
    graph = onnx_model(tmp_path / "model_repository", "mine") / "1/model.onnx"
    before = graph.read_bytes()
    with pytest.raises(BadInput, match="will not replace it"):
        ensure_models(scenario_with(tmp_path, mine="resnet18"), ["mine"])
    assert graph.read_bytes() == before


def test_a_name_cannot_steer_the_export_out_of_the_repository(tmp_path):
    with pytest.raises(BadInput, match="cannot name a model's folder"):
        export_models(tmp_path / "models", {"../outside": ModelSpec(source="resnet18")})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(CannotMeasure, match=r"needs torch.*extra `export`"):
        ensure_models(scenario_with(tmp_path, m="resnet18"), ["m"])


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, np.nan], [1.0, np.inf], [1.0]])
def test_the_check_catches_a_wrong_value_or_shape(wrong):
    right = np.array([1.0, 2.0])
    assert difference([right], [right + 1e-4], fp16=False) == pytest.approx(5e-5)
    with pytest.raises(CannotMeasure):
        difference([right], [np.array(wrong)], fp16=False)
