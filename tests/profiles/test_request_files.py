"""Other tools' records of requests, as their versions write them."""

import json

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.outcomes import NEVER
from migload.profiles.request_files import read_requests
from migload.profiles.rows import read_profile
from support.commands import migload
from support.made_up_engines import poisson, seen

HEADER = "arrival_s,prompt_tokens,output_tokens,ttft_ms,latency_ms"
START_NS = 1_768_918_479_000_000_000


def read(tmp_path, kind, text):
    (path := tmp_path / "file").write_text(text)
    runs, warnings = read_requests(kind, [path])
    return runs[path], " ".join(warnings)


def aiperf(at_s, end_s, error=None, about=None, **metrics):
    times = {"request_start_ns": START_NS + int(at_s * 1e9), "request_end_ns": START_NS + int(end_s * 1e9)}
    values = {name: {"value": n, "unit": "ms" if n % 1 else "tokens"} for name, n in metrics.items()}
    about = {"benchmark_phase": "profiling", "was_cancelled": False} | times | (about or {})
    return json.dumps({"metadata": about, "metrics": values, "error": error})


ANSWER = {"time_to_first_token": 100.5, "request_latency": 1100.5, "output_sequence_length": 11}


def test_a_table_may_have_other_units_and_any_order(tmp_path):
    header = "Arrival (ms);Prompt tokens;Output tokens;TTFT (s);latency_us;user"
    run, said = read(tmp_path, "requests", f"{header}\n2500;30;5;0,25;900000;a\n500;20;1;0,1;100000;b")
    assert np.array([run.at_s, run.first_s, run.done_s]) == pytest.approx(
        np.array([[0, 2], [0.1, 2.25], [0.1, 2.9]])
    )
    assert run.prompt_tokens.tolist() == [20, 30] and "not used: user" in said


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("1,20,5,900,0.95", "line 3: '0.95' in column 'latency_ms' is less than its first token"),
        ("1,20,5,,950", "line 3: .* Measure with streaming on"),
        ("1,20,,100,950", "line 3: .* must count the answer's tokens"),
        ("1,0,5,100,950", "line 3: .* must count the prompt's tokens"),
        ("1,20.5,5,100,950", "not a whole number"),
    ],
)
def test_a_line_that_cannot_be_is_named(tmp_path, line, said):
    with pytest.raises(BadInput, match=said):
        read(tmp_path, "requests", f"{HEADER}\n0,20,5,100,950\n{line}\n")


def test_aiperfs_failures_and_warm_up_are_only_load(tmp_path):
    lines = [
        aiperf(0, 1.2, about={"benchmark_phase": "warmup"}, input_sequence_length=50, **ANSWER),
        aiperf(2, 3.2, input_sequence_length=50, usage_prompt_tokens=58, **ANSWER),
        aiperf(3, 3.65, {"code": 499}, {"was_cancelled": True}, error_isl=70),
        aiperf(4, 4.01, {"code": 500}, error_isl=90),
    ]
    run, said = read(tmp_path, "aiperf", "\n".join(lines))
    assert run.timed.tolist() == [False, True, False] and "2 requests of 4 that failed" in said
    assert (run.prompt_tokens.tolist(), run.output_tokens.tolist()) == ([50, 58, 70], [11, 11, 5])
    assert run.done_s[1] == pytest.approx(3.1005)


@pytest.mark.parametrize(
    ("counted", "cached"), [({}, [NEVER, 61]), ({"usage_prompt_cache_read_tokens": 48}, [0, 48])]
)
def test_a_later_turn_finds_its_history_unless_the_server_counted(tmp_path, counted, cached):
    session = {"about": {"x_correlation_id": "a"}} | ANSWER
    lines = (
        aiperf(0, 1.2, input_sequence_length=50, **session),
        aiperf(2, 4, input_sequence_length=99, **session | counted),
    )
    assert read(tmp_path, "aiperf", "\n".join(lines))[0].cached_tokens.tolist() == cached


def test_guidellms_report_gives_the_published_requests(shared_data):
    paths = (
        shared_data / "blis/guidellm-0.6-trimmed.json",
        shared_data / "blis/h100-codellama34b-prefill-b64.csv",
    )
    (report,), (table,) = (
        read_requests(k, [p])[0].values() for k, p in zip(("guidellm", "requests"), paths, strict=True)
    )
    stage = table.take(slice(160, None))
    assert report.prompt_tokens.tolist() == stage.prompt_tokens.tolist()
    assert report.first_s == pytest.approx(stage.first_s - stage.at_s[0], abs=1e-3)
    with pytest.raises(BadInput, match="give --format requests"):
        read_requests("guidellm", paths[1:])


def test_an_older_guidellms_report_must_keep_every_request(tmp_path):
    times = {
        "start_time": 1.8e9,
        "first_token_time": 1.8e9 + 1,
        "last_token_time": 1.8e9 + 3,
        "end_time": 1.8e9 + 4,
    }
    request = times | {"prompt_tokens": 9, "output_tokens": 5}
    stage = {
        "request_totals": {"successful": 1},
        "requests": {"successful": [request], "incomplete": [request]},
    }
    run, _ = read(tmp_path, "guidellm", json.dumps({"benchmarks": [stage]}))
    assert (run.done_s.tolist(), run.timed.tolist()) == ([3, 3], [True, False])
    with pytest.raises(BadInput, match="only a sample of a stage's requests, 1 of 80"):
        read(
            tmp_path, "guidellm", json.dumps({"benchmarks": [stage | {"request_totals": {"successful": 80}}]})
        )


def test_files_of_one_time_are_not_taken_for_two_runs(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "profile_export.jsonl").write_text(aiperf(0, 2, input_sequence_length=5, **ANSWER))
    with pytest.raises(BadInput, match="recorded at the same time"):
        read_requests("aiperf", [tmp_path])


def test_an_import_of_several_files_shows_its_errors_and_what_it_assumed(tmp_path):
    for name, rate in (("light", 1), ("heavy", 12)):
        run = seen(poisson(30, rate))
        times_ms = (1000 * run.times_s()[metric] for metric in ("ttft", "latency"))
        table = np.array([run.at_s + 1, run.prompt_tokens, run.output_tokens, *times_ms]).T
        np.savetxt(tmp_path / f"{name}.csv", table, "%.8g", ",", header=HEADER, comments="")
    words = "light.csv heavy.csv --format requests --model m --gpu-type a100-80gb --slice 1g --max-batch 32"
    done = migload("profile", "import", *words.split(), "--out", "p.csv", cwd=tmp_path)
    (row,) = read_profile(tmp_path / "p.csv")
    assert (row.batch, row.max_batch_tokens, row.step_ms) == (32, 2048, pytest.approx(12, rel=0.03))
    assert "Assumed: 2,048 tokens in a step and a KV cache that never fills" in row.note
    for text in (done.stdout, (tmp_path / "p.html").read_text()):
        assert f"{row.tpot_p99_error:+.1%}" in text and "Assumed" in text
