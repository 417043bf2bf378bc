"""What a sweep plans, refuses and computes, with nothing started."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from migload.cli.profile import app
from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import locked, write_document
from migload.common.processes import describe_exit
from migload.gpu.spec import PowerSetting
from migload.profiles.rows import ProfileRow, write_profile
from migload.run.options import RunOptions
from migload.scenario.files import build_scenario
from migload.studies.profile.figures import batch_ends_s, failure, gpu_activity, timing, turns_s
from migload.studies.profile.setup import scenario_from_flags, survey
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import Place, ProfilePoint, ProfileSweep, ProfileTable, points_of
from support.factories.nets import source
from support.nvml import Host
from support.triton import echo_model

CORE = Place("cpu", "1cpu")


def scenario(**content):
    return build_scenario({"workloads": [{"model": "m", "rate": 1}]} | content)


def point(batch=1, length=None, instances=1, model="m"):
    return ProfilePoint(CORE, model, "inference", instances, batch, length)


def row(at, status="ok"):
    return ProfileRow(**at.columns, status=status, latency_ms=1, origin="measured")


def command(*args):
    return CliRunner().invoke(app, ["profile", "run", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@given(st.integers(1, 16), st.lists(st.floats(0, 0.9), min_size=1, max_size=5), st.floats(0.001, 0.5))
def test_the_turn_of_an_instance_is_found_whatever_the_phases(batch, phases, turn_s):
    ends = np.concatenate([(phase + np.arange(30)) * turn_s for phase in phases])
    responses = np.random.default_rng(0).permutation(np.repeat(ends, batch))
    turns = turns_s(batch_ends_s(responses, batch), len(phases), 5 * turn_s, 25 * turn_s)
    figures = timing([turns], batch * len(phases))
    assert figures["latency_ms"] == pytest.approx(1000 * turn_s)
    assert figures["throughput"] == pytest.approx(batch * len(phases) / turn_s)


def test_the_spread_is_of_batches_and_a_p99_needs_a_hundred():
    times = np.random.default_rng(0).normal(0.02, 0.002, 2000)
    turns = turns_s(batch_ends_s(np.repeat(times.cumsum(), 4), 4), 1, 0, 100)
    assert timing([turns], 4)["latency_std_ms"] == pytest.approx(2, rel=0.05)
    assert timing([turns], 4)["latency_p99_ms"] == pytest.approx(24.65, rel=0.02)
    assert timing([turns[:99]], 4)["latency_p99_ms"] is None


def test_a_slice_never_borrows_the_activity_of_its_gpu():
    metrics = {"gpu_utilisation": 0.9, "instance3_engine_active": 0.4}
    assert [gpu_activity(metrics, instance) for instance in (None, 3, 5)] == [0.9, 0.4, None]


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9", True),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("DefaultCPUAllocator: can't allocate memory", True),
        (f"Triton 1cpu-0 {describe_exit(-9)}.", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_told_from_other_failures(message, verdict):
    assert failure(message)["status"] == ("oom" if verdict else "failed")


def test_power_settings_come_besides_the_default_and_only_on_gpus():
    sweep = ProfileSweep(batches=(4, 1, 4), settings=[PowerSetting(200)])
    points = points_of(scenario(), sweep, [("a100-80gb", "1g.10gb"), ("cpu", "1cpu")])
    assert list(map(str, points)) == [
        f"m on {place}, batch {batch}"
        for place in ("1g.10gb", "1g.10gb at 200 W", "1cpu")
        for batch in (1, 4)
    ]


def test_lengths_span_those_of_the_workload():
    varied = scenario(workloads=[{"model": "m", "rate": 1, "length": {"choice": [16, 32, 64, 128, 256]}}])
    assert [p.length for p in points_of(varied, ProfileSweep(batches=[1]), [CORE[:2]])] == [16, 64, 256]


def test_resuming_skips_what_is_known_and_retries_what_failed():
    image = point(model="image")
    table = ProfileTable([row(point(1, 8)), row(point(2, 8), "oom"), row(point(4, 8), "failed"), row(image)])
    assert all(map(table.rounds_of, [point(1, 8), point(1), point(2, 8), image._replace(length=64)]))
    assert not any(map(table.rounds_of, [point(1, 16), point(4, 8), point(1, 8, instances=2)]))


def visit(batch, latency_ms, status="ok", **more):
    return ProfileRow(**point(batch).columns, status=status, latency_ms=latency_ms, origin="measured", **more)


def test_rounds_are_pooled_and_their_differences_are_the_drift():
    table = ProfileTable()
    for latency_ms, transit_ms in ((8, 1), (12.5, 2), (10, 9)):
        table.add(visit(1, latency_ms, transit_ms=transit_ms, batches=50))
        table.add(visit(4, latency_ms, latency_std_ms=latency_ms, batches=8))
    one, four = table.rows
    assert (one.latency_ms, one.drift, one.rounds, one.batches) == pytest.approx((10, np.log(1.25), 3, 150))
    # Batches as few and as varied as these explain the differences by themselves.
    assert (four.drift, four.transit_ms) == (0, 2)
    assert ProfileTable(table.rows, table.visits).rounds_of(point(4)) == 3


def test_a_failed_round_is_noted_and_tried_again_but_running_out_of_memory_is_final():
    table = ProfileTable()
    for batch, status in ((1, "ok"), (2, "ok"), (1, "failed"), (2, "oom")):
        table.add(visit(batch, 5, status, note="It died." * (status != "ok")))
    assert [(r.status, r.note) for r in table.rows] == [
        ("ok", "A round was left out: It died."),
        ("oom", "It died."),
    ]
    resumed = ProfileTable(table.rows, table.visits)
    assert [each.rounds_of(point(n)) for each in (table, resumed) for n in (1, 2)] == [2, np.inf, 1, np.inf]


def test_a_retry_replaces_the_failure_that_knew_no_length():
    table = ProfileTable([row(point(), "failed")])
    table.add(row(point(length=128)))
    assert [(r.length, r.status) for r in table.rows] == [(128, "ok")]


def test_only_points_that_are_no_smaller_in_any_way_are_spared():
    table = ProfileTable([row(point(8, 64, 2), "oom")])
    assert table.smaller_out_of_memory(point(16, 64, 3)) == point(8, 64, 2)
    others = [point(4, 128, 2), point(16, 32, 2), point(16, 64, 1), point(16, 64, 2, "other")]
    assert not any(map(table.smaller_out_of_memory, others))


def test_rows_carry_over_only_to_the_same_model_and_one_sweep_at_a_time(tmp_path):
    def sweep(model, resume=True):
        points = ProfileSweep(slices=["1cpu"], batches=[8], tasks=["training"])
        return Profiling(scenario(models={"m": model}), points, tmp_path, RunOptions(), resume=resume)

    stored = row(point()._replace(task="training", batch=8, length=None, instances=1))
    write_document(tmp_path / "sweep.json", sweep("resnet18").document)
    write_profile(tmp_path / "profile.csv", [stored])
    assert sweep("resnet18").run().rows == [stored]
    with pytest.raises(BadInput, match="different 'model m'"):
        sweep("resnet50").run()
    with pytest.raises(BadInput, match="Add --resume"):
        sweep("resnet18", resume=False).run()
    with locked(tmp_path, "study"), pytest.raises(BadInput, match="still writing"):
        sweep("resnet18").run()


def test_flags_name_a_stored_model_or_a_source(tmp_path, no_gpu):
    echo_model(tmp_path / "model_repository", "stored")
    chosen = scenario_from_flags(None, ["stored", "ResNet18"], [], emulated=False)
    assert (chosen.model_names, list(chosen.models)) == (("stored", "resnet18"), ["resnet18"])
    assert chosen.model_repository == tmp_path / "model_repository"


def test_a_flag_picks_one_model_of_a_scenario_and_keeps_its_slices(tmp_path, no_gpu):
    workloads = [{"model": name, "rate": 1, "length": 8} for name in "ab"]
    layouts = {"apart": [{"slice": "2cpu", "models": ["a"]}, {"slice": "1cpu", "models": ["b"]}]}
    (file := tmp_path / "s.yaml").write_text(json.dumps({"workloads": workloads, "layouts": layouts}))
    chosen = scenario_from_flags(file, ["b"], [], emulated=False)
    points = points_of(chosen, ProfileSweep(batches=[1]), survey(chosen, ProfileSweep(), None, None).slices)
    assert list(map(str, points)) == [f"b on {cores}cpu, batch 1, length 8" for cores in (2, 1)]


def test_a_gpu_gets_one_slice_of_each_size_and_consent_only_for_changes(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch, "a100-80gb")
    host.gpu.cut(at0="3g.40gb")
    every = survey(scenario(), ProfileSweep(), None, None)
    assert [name for _, name in every.slices] == ["1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"]
    assert "in place of its 3g.40gb" in every.changes[1]
    assert not survey(scenario(), ProfileSweep(slices=["3g"]), None, None).changes
    with pytest.raises(BadInput, match="100 to 400 W"):
        survey(scenario(), ProfileSweep(settings=[PowerSetting(50)]), None, None)


def test_no_gpu_changes_in_a_dry_run_or_without_consent(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch, "a100-80gb")
    content = {"models": {"m": source("plain")}, "workloads": [{"model": "m", "rate": 1}]}
    (file := tmp_path / "s.yaml").write_text(json.dumps(content))
    args = [file, "--task", "training", "--slices", "1g,2g", "--clocks", "900", "--out", tmp_path / "out"]
    shown = command(*args, "--dry-run").stdout
    assert "24 points to measure: about" in shown
    assert "1g.10gb, 2g.20gb" in shown
    with pytest.raises(BadInput, match="--yes"):
        command(*args)
    assert (host.state.changes, (tmp_path / "out").exists()) == (0, False)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("", "Say what to profile"),
        ("--model resnet19", "Did you mean 'resnet18'"),
        ("--model nets.py:build", "--input ids"),
        ("--model resnet18 --batch 1,two", "not 'two'"),
        ("--model resnet18 --batch 0", "from 1 to"),
        ("--model resnet18 --task train", "Did you mean 'training'"),
        ("--model resnet18 --slices 9999cpu", "cores"),
        ("--model resnet18 --slices 1cpu --power-limits 200W", "no power settings"),
        ("--model resnet18 --slices 1g", "needs a GPU"),
        ("--model resnet18 --resume", "Name it with --out"),
        ("--model resnet18 -t 0", "more than 0s"),
        ("--model net.onnx --task training", "from an ONNX file"),
        ("--model resnet18 --task both --emulate p.csv", "training uses none"),
        (f"--model resnet18 --length {','.join(map(str, range(1, 2000)))}", "limit is 10,000"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, no_gpu, args, words):
    with pytest.raises((BadInput, CannotMeasure), match=words):
        command(*args.split())
    assert not list(tmp_path.iterdir())
