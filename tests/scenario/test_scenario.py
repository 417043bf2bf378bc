import itertools
import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from migload.cli.init import SCHEMA_PATH
from migload.cli.run_flags import read_scenario
from migload.common.errors import BadInput
from migload.common.yaml_files import read_yaml
from migload.run.flags import RunFlags
from migload.scenario.files import build_scenario, dump_scenario, load_scenario
from migload.scenario.json_schema import json_schema
from migload.scenario.overrides import override
from migload.scenario.slo import Slo
from support.commands import ROOT

FULL = """\
duration: 60s
model_repository: models
models:
  bert: google-bert/bert-base-uncased
  mine: {source: net.onnx}
workloads:
  - model: resnet50
    rate: 1e3
    arrivals: {gamma: {cv: 2}, bursts: {on: 1s, off: 3s}}
    slo: {P50: 20 ms, p99.9: 0.05s, first_response: {p99: 5ms}}
  - model: bert
    rate: 400
    inputs: {input_ids: {shape: [128], range: [0, 30000]}}
layouts:
  whole: 7g.80gb
  mixed: 3g.40gb+2x2g.20gb
  split:
    - {slice: 3g.40gb, models: [resnet50]}
    - {slice: 2g.20gb, count: 2, models: bert}
  shared:
    - {slice: 7g.80gb, servers: 4, sharing: mps}
  fleet:
    gpus:
      - {type: h100-80gb, count: 2, power_limit: 500W, slices: 7x1g.10gb}
  laptop: 2x1cpu
"""
ONE = {"workloads": [{"model": "m", "rate": 1}]}


def load(folder, text):
    (folder / "s.yaml").write_text(text)
    return load_scenario(folder / "s.yaml")


def test_short_forms_expand_and_paths_follow_the_file(tmp_path):
    scenario = load(tmp_path, FULL)
    assert [(s.slice, s.count) for s in scenario.layouts["mixed"].gpus[0].slices] == [
        ("3g.40gb", 1),
        ("2g.20gb", 2),
    ]
    assert scenario.layouts["fleet"].gpus[0].power_limit == 500
    assert scenario.model_repository == tmp_path / "models"
    assert scenario.models["mine"].source == str(tmp_path / "net.onnx")
    assert scenario.workloads[0].slo.headline == ("latency", 99.9, 0.05)


def test_a_saved_scenario_reads_back_the_same_anywhere(tmp_path):
    scenario = load(tmp_path, FULL)
    (tmp_path / "elsewhere").mkdir()
    assert load(tmp_path / "elsewhere", dump_scenario(scenario)) == scenario


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("duration", "duraton", r"line 1: unknown key 'duraton'. Did you mean 'duration'\?"),
        ("rate: 400", "rat: 400", r"line 12: workloads\[1\]: unknown key 'rat'. Did you mean 'rate'\?"),
        ("rate: 400", "timeout: 4s", "unknown key 'timeout' here. It belongs at the top level"),
        ("rate: 400", "max_batch: 4", "It belongs under 'models' or under 'slices'"),
        ("duration", "p99", "It belongs under 'slo'"),
        ("rate: 400", "models: a", "Did you mean 'model'"),
        ("20 ms", "20", r"line 10: workloads\[0\].slo: '20' needs a unit: write 20ms or 20s"),
        ("rate: 400", "rate: -4", r"line 12: workloads\[1\].rate: '-4' is not a rate"),
        ("    rate: 400\n", "", "no load. Add `rate"),
        ("sharing: mps", "sharing: mpss", r"line 21: layouts.shared\[0\].sharing: .* Did you mean 'mps'"),
        ("models: bert}", "models: bertt}", "Nothing in layout 'split' serves 'bert'"),
        ("2x1cpu", "2 cores", "line 25: layouts.laptop: Cannot read the slices"),
        ("duration: 60s", "format: 2", "Upgrade migload"),
        ("duration: 60s", "metadata: {authorization: Bearer abc}", "looks like a secret"),
        ("- model: bert", "- model: resnet50", "Give each a 'name'"),
    ],
)
def test_an_error_names_the_place_and_the_fix(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, FULL.replace(old, new))


@pytest.mark.parametrize(
    ("given_url", "url"),
    [("grpc://host:8001", "host:8001"), ("[::1]:8001", "[::1]:8001"), ("host", "host:8001")],
)
def test_addresses_as_people_type_them(given_url, url):
    assert build_scenario(ONE | {"endpoints": [given_url]}).endpoints[0].url == url


def test_flags_beat_the_file(tmp_path):
    scenario = override(load(tmp_path, FULL), host="a:1,b:2", duration="5", rate_scale=2)
    assert ([e.url for e in scenario.endpoints], scenario.layouts) == (["a:1", "b:2"], {})
    assert (scenario.duration, scenario.workloads[1].rate) == (5, 800)


def test_quick_flags_make_a_scenario():
    flags = RunFlags(host="h:1", model="m", rate="50", slo="P50=2ms, p99<5ms", shape="ids:128")
    (workload,) = read_scenario(flags).workloads
    assert [bound.limit_s for bound in workload.slo.bounds] == [0.002, 0.005]
    assert workload.inputs["ids"].shape == (128,)


WORDS = (
    "workloads model rate slo p99 arrivals trace stages layouts slice gpus endpoints url tls models bounds"
)
KEYS = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["m", "1s", "1g", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(KEYS, VALUES, KEYS, VALUES)
def test_any_content_is_a_scenario_or_a_clear_error(key, value, workload_key, workload_value):
    for content in (
        ONE | {key: value},
        {"workloads": [{"model": "m", "rate": 1, workload_key: workload_value}]},
    ):
        try:
            assert build_scenario(content).workloads
        except BadInput as error:
            assert str(error).startswith("scenario: ")


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA_PATH.read_text()) == json_schema(), "run `make schema`"


def test_the_schema_takes_short_forms_and_refuses_typos(tmp_path):
    (tmp_path / "s.yaml").write_text(FULL)
    validator = jsonschema.Draft202012Validator(json_schema())
    examples = [
        read_yaml(path).content for path in (tmp_path / "s.yaml", *(ROOT / "examples").glob("*.yaml"))
    ]
    for content in examples:
        validator.validate(content)
    assert not validator.is_valid({"workloads": [{"model": "m", "rat": 1}]})


def test_the_shape_flag_keeps_what_else_the_file_says_of_an_input(tmp_path):
    file = tmp_path / "s.yaml"
    file.write_text("workloads: [{model: m, rate: 1, inputs: {ids: {shape: [8], range: [5, 900]}}}]")
    ids = read_scenario(RunFlags(scenario=file, shape="ids:128")).workloads[0].inputs["ids"]
    assert (ids.shape, ids.range) == ((128,), (5, 900))


@pytest.mark.parametrize("devices", ["0,1", "0, 1", "0 1"])
def test_devices_are_parted_by_commas_or_spaces(devices):
    assert read_scenario(RunFlags(model="m", rate="1", devices=devices)).devices == (0, 1)


def test_an_slo_key_in_the_wrong_place_is_told_where_it_belongs():
    """Every nesting of up to three keys. An example that the message gives is itself an SLO."""
    keys = ("end_to_end", "ttft", "tpot", "gap", "first_response", "max_errors", "p95")
    told = 0
    for nesting in (each for depth in (1, 2, 3) for each in itertools.product(keys, repeat=depth)):
        slo = "1%" if nesting[-1] == "max_errors" else "1s"
        for key in reversed(nesting):
            slo = {key: slo}
        try:
            Slo.expand(slo)
        except BadInput as error:
            told += 1
            assert re.search("belongs|a percentile", str(error)), nesting
            for example in re.findall(r"like (.*)\.$", str(error)):
                assert Slo.expand(yaml.safe_load(f"{{{example}}}"))["bounds"]
    assert told > 300
