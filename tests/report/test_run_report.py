import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from migload.common.files import write_document
from migload.common.wording import duration, number, percent
from migload.load.outcomes import Status
from migload.report import run_charts, run_sentences, run_tables, terminal
from migload.report.blocks import Grid
from migload.report.run import print_run, write_run_report
from migload.results.folder import PREDICTION_FILE, save_run
from migload.results.manifest import EndpointInfo, Manifest, Origin, ServerEvent
from migload.results.records import Records
from migload.results.summary import GpuPower, ModelStats, Power, TimeSplit
from migload.scenario.files import build_scenario
from support.browser import browse, drawn_charts, fits_a_phone

SCRIPT = "<script>alert(1)</script>"
FORMULA = "=1+1|[red]*a_model*_with_a_very_long_name_that_goes_on_and_on\x1b[2J"
STAGES = {"stages": [{"duration": "10s", "rate": 100}, {"duration": "10s", "rate": 100, "name": "<b>peak"}]}


def make_run(folder, *, outage=True, slo="p99=50ms", count=4400, **manifest):
    """Two workloads at 100/s each. In an outage, the first loses the 100 requests of one second."""
    scheduled_ns = np.arange(count) * 5_000_000
    workload = np.arange(count) % 2
    latency_ns = (np.random.default_rng(1).gamma(9, 1e6, count)).astype(np.int64)
    lost = (scheduled_ns // 10**9 == 8) & (workload == 0) & outage
    status = np.where(lost, Status.ERROR, Status.OK)
    records = Records.punctual(
        scheduled_ns, scheduled_ns + latency_ns, workload=workload, endpoint=workload, status=status
    )
    workloads = [
        {"model": SCRIPT, "rate": 100, "slo": slo},
        {"model": FORMULA, "arrivals": STAGES, "slo": slo},
    ]
    gpu = {"gpu": "GPU-1", "gpu_type": "a100-80gb", "slice": "3g.40gb"}
    events = [ServerEvent(at_s=at_s, endpoint="a", kind=kind) for at_s, kind in ((8, "lost"), (9, "back"))]
    keys = {
        "scenario": build_scenario({"workloads": workloads}).model_dump(mode="json"),
        "endpoints": [
            EndpointInfo(name="a", models=[SCRIPT], start=0, **gpu),
            EndpointInfo(name="b", models=[FORMULA], start=4, **gpu),
        ],
        "origin": Origin(kind="emulated"),
        "warmup_s": 2,
        "duration_s": 20,
        "complete": True,
        "events": events * outage,
        "warnings": ["Mind the <i>gap</i>."],
        "command": ["/somewhere/migload", "run", "--out", "taken", "my file.yaml", "--out=taken"],
    }
    return save_run(folder, Manifest(**keys | manifest), records)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("run"))
    gpus = {"GPU-1": GpuPower(energy_j=4000, mean_w=200, method="counter")}
    run.summary.power = Power(source="nvml", energy_j=4000, mean_w=200, j_per_good_request=1.03, gpus=gpus)
    run.timeline.power_w = {"GPU-1": [200.0] * len(run.timeline.time_s)}
    run.summary.workloads[SCRIPT].time_split = TimeSplit(
        client_ms=0.1, network_ms=1, queue_ms=2, compute_ms=6
    )
    run.summary.endpoints["a"].triton[SCRIPT] = ModelStats(
        requests=1900, executions=950, mean_batch=2, server_ms=8, queue_ms=2, compute_ms=6, busy_s=5.7
    )
    write_run_report(run)
    return run


def test_the_terminal_fits_80_columns_and_ends_on_the_verdict(run, capsys, monkeypatch):
    monkeypatch.setattr(terminal.console, "_width", 80)
    print_run(run)
    *lines, path = capsys.readouterr().out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert max(map(len, lines)) <= 80
    assert (
        f"SLO missed at 200 requests/s (emulated): {SCRIPT} answered 95.00% of its requests within 50 ms"
        in text
    )
    assert "2,000 100 100 95.0" in text
    assert "Power: 200 W mean, 4,000 J in total, 1.03 J per good request" in text
    assert "[red]" in text
    assert "\x1b" not in text
    assert "\N{HORIZONTAL ELLIPSIS}" not in text
    assert path == f"Report: {run.folder / 'report.html'}"


def test_the_csv_holds_the_figures_and_no_formula(run):
    with (run.folder / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["verdict"], rows[0]["error"], rows[0]["attainment"]) == ("missed", "100", "0.95")
    assert float(rows[0]["p99_ms"]) == run.summary.workloads[SCRIPT].latency_ms.p99
    assert {row["workload"] for row in rows} == {SCRIPT, f"'{FORMULA}"}
    assert [row["stage"] for row in rows if row["stage"]] == ["stage 1", "<b>peak"]


def test_junit_fails_the_workload_that_missed(run):
    root = ElementTree.parse(run.folder / "junit.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "0"]
    assert root.find(".//failure/..").get("classname") == f"migload.{SCRIPT}"


def test_markdown_renders_names_as_text(run):
    html = MarkdownIt().enable("table").render((run.folder / "summary.md").read_text())
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in html
    assert "<td>=1+1|[red]*a_model*_with" in html
    assert not any(tag in html for tag in ("<script", "<i>", "<b>", "<em>"))
    assert "migload run 'my file.yaml'\n" in html


@pytest.mark.parametrize(
    ("settings", "lead", "errors"),
    [
        ({}, "SLO met at 200 requests/s (emulated): ", "0"),
        ({"slo": None}, "No SLO was set: 100% of the requests succeeded", "0"),
        ({"faults": ["A worker was lost."]}, "No verdict: the run is invalid", "3"),
        ({"complete": False, "interrupted": True}, "No verdict: the run is incomplete", "3"),
        ({"complete": False, "count": 0}, "No verdict: no request", "3"),
    ],
)
def test_every_kind_of_ending_gets_its_sentence_and_its_files(tmp_path, capsys, settings, lead, errors):
    run = make_run(tmp_path, outage=False, **settings)
    write_run_report(run)
    print_run(run)
    assert lead in " ".join(capsys.readouterr().out.split())
    assert f"Not measured. {run.summary.power_absent}" in (tmp_path / "summary.md").read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == errors


def test_a_verdict_that_is_not_conclusive_says_how_much_longer_to_run(run):
    summary = run.summary.model_copy(update={"conclusive": False, "more_s": 183.0})
    assert "Run about 3 min longer" in run_sentences.not_conclusive(summary)
    assert run_sentences.not_conclusive(summary.model_copy(update={"conclusive": True})) is None


def test_a_range_that_clears_its_bound_does_not_take_the_blame_for_too_few_requests(tmp_path):
    run = make_run(tmp_path, outage=False, slo="p95=50ms", count=900, duration_s=2.5)
    assert run_sentences.not_conclusive(run.summary).startswith(
        f"Not conclusive: the share of {SCRIPT} that succeeds may be 98.53-100%, and max_errors asks for 99%;"
    )
    rows = [[*map(str, row[1:2] + row[4:])] for row in run_tables.bounds(run.summary, wide=False).rows[:2]]
    assert rows == [
        ["p95 <= 50ms", "98.53-100%", "met"],
        ["errors <= 1%", "98.53-100%", "met (not conclusive)"],
    ]


def test_the_bound_that_decides_is_in_the_headline_the_chart_and_the_prediction(tmp_path):
    run = make_run(tmp_path, outage=False, slo="p97.5=14ms,p99.9=1s")
    write_document(tmp_path / PREDICTION_FILE, run.summary)
    name, bound = run.summary.deciding
    latencies_ms = np.sort(run.measured(name).values_ns()) / 1e6
    assert bound.observed_ms == latencies_ms[1949]
    assert f"needs 97.5% (P97.5 {latencies_ms[1949]:.1f} ms)" in run_sentences.lead(run.summary)
    lines = {
        line["name"]: line["y"] for line in run_charts.latency(run, name).traces if line["visible"] is True
    }
    assert list(lines) == ["P50", "P97.5", "P99.9"]
    assert lines["P97.5"][2] == np.sort(run.measured(name).values_ns()[:100])[97] / 1e6
    assert [name, "P97.5", *[f"{latencies_ms[1949]:.1f} ms"] * 2, "+0.0%"] in run_tables.prediction(run).rows


def test_figures_never_round_up_to_their_target():
    assert [percent(share) for share in (0.98999, 0.99, 0.999999, 1, None)] == [
        "98.99%",
        "99.00%",
        "99.99%",
        "100%",
        "-",
    ]
    assert [number(value) for value in (0.04213, 9.996, 12345.6, 0)] == ["0.0421", "10.0", "12,346", "0"]
    assert [duration(seconds) for seconds in (0.05, 90, 36000)] == ["50 ms", "90 s", "10 h"]


@pytest.mark.slow
def test_the_report_opens_offline_with_its_charts_drawn_and_names_as_text(run):
    with browse(run.folder / "report.html") as page:
        charts = drawn_charts(page)
        assert page.text_content("h1").startswith(
            f"SLO missed at 200 requests/s (emulated): {SCRIPT} answered"
        )
        assert "SLO p99 <= 50ms" in charts[f"{SCRIPT}: latency distribution"]
        assert "outage" in charts[f"{SCRIPT}: latency over time"]
        assert f"{SCRIPT} failed" in charts["Offered load and goodput"]
        assert SCRIPT in charts["Breakdown of the mean latency"]
        assert "GPU-1" in charts["Power of each physical GPU"]
        outage = page.locator("section", has_text="Recovered").get_by_role("cell").all_text_contents()
        assert (outage[:4], outage[-1]) == (["a", "6 s", "1 s", "100"], "990 ms")
        assert page.locator(".slice span").first.text_content() == SCRIPT
        assert fits_a_phone(page)


def test_a_column_of_slices_is_not_one_of_figures():
    grid = Grid(["GPUs", "Slices", "Speed"], [["2", "3 x 2g.20gb bert", "1.8x"]])
    assert grid.numeric == [False, False, True]
