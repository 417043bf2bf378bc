"""`migload init` on model repositories as people keep them."""

import re
import shutil

import pytest
from onnx import TensorProto, helper

from migload.cli.init import write_first_scenario
from migload.common.errors import BadInput
from migload.scenario.files import load_scenario
from support.commands import ROOT, migload
from support.scenarios import summary_of
from support.triton import echo_model, onnx_model, save_graph

ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
input { name: "I" data_type: TYPE_FP32 dims: 64 } output { name: "O" data_type: TYPE_FP32 dims: 64 }
ensemble_scheduling { step {
  model_name: "step" model_version: -1
  input_map { key: "INPUT" value: "I" } output_map { key: "OUTPUT" value: "O" }
} }
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model_repository").mkdir()
    return tmp_path / "model_repository"


def graph(path, shape, kind=TensorProto.FLOAT):
    source, result = ([helper.make_tensor_value_info(name, kind, shape)] for name in ("x.1", "y"))
    save_graph(helper.make_graph([helper.make_node("Identity", ["x.1"], ["y"])], "g", source, result), path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def init(folder, repository=None):
    write_first_scenario(None, repository, out := folder / "scenario.yaml")
    return load_scenario(out)


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_the_scenario_runs_as_written(repository, tmp_path):
    graph(repository / "tökens" / "1" / "model.onnx", ["batch", 4])
    graph(repository / "tökens" / "10" / "model.onnx", ["batch", "length"], TensorProto.INT64)
    echo_model(repository, "step", "sequence_batching {}")
    write(repository / "whole" / "config.pbtxt", ENSEMBLE)
    write(repository / "engine" / "config.pbtxt", 'backend: "vllm"')
    assert migload("init", cwd=tmp_path).returncode == 0
    done = migload("run", "scenario.yaml", "-t", "1.5s", "--warmup", "0s", "--out", "run", cwd=tmp_path)
    assert (tmp_path / "run" / "summary.json").exists(), done.stderr
    workloads = summary_of(tmp_path / "run")["workloads"]
    assert list(workloads) == ["tökens", "whole"]
    assert all(result["ok"] == result["scheduled"] > 0 for result in workloads.values())


@pytest.mark.parametrize(
    ("shape", "kind", "config", "expected"),
    [
        (["batch", 4], TensorProto.FLOAT, "", (4,)),
        (["batch"], TensorProto.FLOAT, "", (1,)),
        ([1, 3, "h", "w"], TensorProto.FLOAT16, "", (1, 3, 128, 128)),
        (["batch", "texts"], TensorProto.STRING, "", (1,)),
        (["batch", 4], TensorProto.FLOAT, 'max_batch_size: 2 input { name: "x.1" }', (4,)),
        (["n", "m"], TensorProto.INT64, 'input { name: "x.1" data_type: TYPE_INT64 dims: [-1, 9] }', (1, 9)),
    ],
)
def test_inputs_come_from_the_config_or_the_graph(repository, tmp_path, shape, kind, config, expected):
    graph(repository / "m" / "1" / "model.onnx", shape, kind)
    write(repository / "m" / "config.pbtxt", config)
    (workload,) = init(tmp_path).workloads
    assert workload.inputs["x.1"].shape == expected


def test_the_version_is_the_one_that_triton_would_serve(repository, tmp_path, capsys):
    for name in ("latest", "pinned"):
        for version in (2, 10):
            graph(repository / name / str(version) / "model.onnx", ["batch", version])
    write(repository / "pinned" / "config.pbtxt", "version_policy { specific { versions: 2 } }")
    assert [workload.inputs["x.1"].shape for workload in init(tmp_path).workloads] == [(10,), (2,)]
    assert "version 10" in said(capsys)


def test_what_is_left_out_is_named_with_the_reason(repository, tmp_path, capsys):
    for name in ("1e3", "null", "a b", "unfinished"):
        onnx_model(repository, name)
    (repository / "unfinished" / "2").mkdir()
    graph(repository / "loose.onnx", [1])
    graph(repository / "flat" / "model.onnx", [1])
    graph(repository / "scalar" / "1" / "model.onnx", [])
    write(repository / "pointer" / "1" / "model.onnx", "version https://git-lfs.github.com/spec/v1\n")
    write(repository / "whole" / "config.pbtxt", ENSEMBLE)
    write(repository / "notes\nworkloads: []", "")
    write(repository / ".DS_Store", "")
    assert [workload.model for workload in init(tmp_path).workloads] == ["1e3", "null"]
    reasons = dict(re.findall(r"Left out (.+?): (.*?)(?=Left out|$)", said(capsys)))
    expected = {
        "a b": "Rename",
        "flat": "a folder for each version",
        "loose.onnx": "move it to",
        "notes workloads": "not a model's folder",
        "pointer": "git lfs pull",
        "scalar": "no dimension",
        "unfinished": "is missing",
        "whole": "no model 'step'",
    }
    assert reasons.keys() == expected.keys()
    assert [name for name, words in expected.items() if words not in reasons[name]] == []


def test_published_configs_give_a_scenario_for_the_image(repository, tmp_path, shared_data):
    for name, file in (("llama", "vllm_minimal"), ("tensorrt_llm", "tensorrt_llm")):
        write(
            repository / name / "config.pbtxt",
            (shared_data / "triton" / "pbtxt" / f"{file}.pbtxt").read_text(),
        )
    scenario = init(tmp_path)
    assert (scenario.model_names, scenario.server.launcher) == (("llama", "tensorrt_llm"), "docker")
    assert list(scenario.workloads[1].inputs) == ["input_ids", "input_lengths", "request_output_len"]


def test_only_migloads_own_configs_are_exported_over(repository, tmp_path, capsys):
    for name in ("minilm", "resnet50"):
        write(
            repository / name / "config.pbtxt",
            (ROOT / "model_repository" / name / "config.pbtxt").read_text(),
        )
    with (repository / "resnet50" / "config.pbtxt").open("a") as config:
        config.write("# Ours, whose weights come from the build.\n")
    scenario = init(tmp_path)
    assert list(scenario.models) == list(scenario.model_names) == ["minilm"]
    assert "Left out resnet50" in said(capsys)


def test_the_repository_is_found_from_a_scenario_elsewhere_that_then_moves(repository, tmp_path):
    onnx_model(tmp_path / "project" / "my models", "m")
    init(tmp_path / "project" / "tests", (tmp_path / "project" / "my models").relative_to(tmp_path))
    shutil.move(tmp_path / "project", tmp_path / "moved")
    scenario = load_scenario(tmp_path / "moved" / "tests" / "scenario.yaml")
    assert scenario.model_repository.resolve() == tmp_path / "moved" / "my models"
    assert "a guess" in (tmp_path / "moved" / "tests" / "scenario.yaml").read_text()


def test_with_no_models_it_says_so_and_writes_the_built_in_one(repository, tmp_path, capsys):
    assert list(init(tmp_path).models) == ["resnet50"]
    assert "--model-repository" in said(capsys)
    with pytest.raises(BadInput, match="overwrites nothing"):
        init(tmp_path)


@pytest.mark.parametrize(
    ("given", "message"), [("gone", "no folder"), ("m", "is one model"), ("m/1", "holds no model")]
)
def test_a_folder_that_is_no_repository_is_refused(repository, tmp_path, given, message):
    onnx_model(repository, "m")
    with pytest.raises(BadInput, match=message):
        init(tmp_path, repository / given)
    assert not (tmp_path / "scenario.yaml").exists()
