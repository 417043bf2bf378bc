"""`capacity --rates` from flags alone, on a queue that serves 50 requests a second, and its report."""

import json
import re
import shutil

import pytest

from migload.common.errors import BadInput
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario, scenario_content
from migload.simulation.simulate import simulate
from migload.studies.capacity.answer import capacity_answer
from migload.studies.capacity.document import CapacityStudy
from migload.studies.capacity.options import parse_rates
from migload.studies.capacity.report import write_capacity_report
from migload.studies.digest import digest
from support.browser import browse, click_point, drawn_charts, figure, fits_a_phone, table
from support.brute_force import row
from support.commands import migload
from support.queue_server import queue_server


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("100:500:100", (100, 200, 300, 400, 500)),
        ("0.1:0.3:0.1", (0.1, 0.2, 0.3)),
        ("10:25:10", (10, 20)),
        ("400, 50,100,50", (50, 100, 400)),
    ],
)
def test_rates_are_a_range_or_a_list(text, rates):
    assert parse_rates(text) == rates


@pytest.mark.parametrize("text", ["", "100:500", "500:100:100", "0:10:5", "1:5:0", "1:1000000:1", "a:b:c"])
def test_other_rates_are_refused(text):
    with pytest.raises(BadInput):
        parse_rates(text)


def test_each_workload_has_its_own_outcome_when_one_is_overloaded(tmp_path):
    profile = Profile([row("quick", latency_ms=1), row("slow", latency_ms=10)])
    workloads = [{"model": model, "rate": 150, "slo": "p97=200ms"} for model in ("quick", "slow")]
    layouts = {"apart": [{"slice": "1g", "models": [each["model"]]} for each in workloads]}
    scenario = build_scenario({"workloads": workloads, "layouts": layouts, "duration": 5, "warmup": 0})
    run = simulate(scenario, profile, "apart", ranged=False)
    study = CapacityStudy(scenario=scenario_content(scenario), base_rps=300, rates=[300], limit="max-rate")
    study.trials = [digest("sweep", 1, scenario, run.summary(), run.records, 5)]
    write_capacity_report(study, tmp_path)
    lines = [line for line in (tmp_path / "capacity.md").read_text().splitlines() if line.startswith("| ")]
    header = next(line for line in lines if "Answered" in line).split(" | ")
    quick, slow = (dict(zip(header, x.split(" | "), strict=True)) for x in lines if x.startswith("| 300 |"))
    assert (quick["Answered"], quick["Outcome |"], slow["Outcome |"]) == ("100%", "met |", "overloaded |")
    assert float(slow["Answered"].rstrip("%")) == pytest.approx(100 * 100 / 150, abs=5)
    assert float(quick["P97 ms"]) < 3 and capacity_answer(study).endswith("Try lower --rates.")


@pytest.mark.slow
class TestASweep:
    @pytest.fixture(scope="class")
    @classmethod
    def swept(cls, tmp_path_factory):
        out = tmp_path_factory.mktemp("sweep") / "out"
        flags = ["--model", "m", "--slo", "p99=400ms", "--rates", "10,20,100", "-t", "2s", "--out", out]
        with queue_server(delay_s=0.02) as server:
            done = migload("capacity", "-H", server.url, *flags, "--target-rate", 500, "--price", 2)
        assert done.returncode == 0, done.stderr
        return out, done.stdout, json.loads((out / "capacity.json").read_text())

    def test_the_table_has_each_rate_and_the_range_stays_under_the_overload(self, swept):
        _, printed, study = swept
        rows = re.findall(r"^ *([\d.]+) .* (met|overloaded) *$", printed, re.MULTILINE)
        assert [(float(rate), outcome) for rate, outcome in rows] == [
            (10, "met"),
            (20, "met"),
            (100, "overloaded"),
        ]
        assert study["low_rps"] < 50 and 20 < study["high_rps"] <= 100

    def test_the_count_of_gpus_says_what_it_takes_a_running_server_for(self, swept):
        for text in (swept[1], (swept[0] / "capacity.md").read_text()):
            assert "are taken to share one GPU" in " ".join(text.split())

    def test_one_locust_makes_all_the_trials(self, swept):
        logs = "".join(log.read_text() for log in swept[0].rglob("locust.log"))
        assert logs.count("Starting Locust") == 1

    def test_rows_and_points_lead_to_their_trials_and_back(self, swept):
        out, _, study = swept
        reports = [(out / trial["folder"] / "report.html") for trial in study["trials"]]
        with browse(out / "report.html", within=out) as page:
            page.get_by_role("link", name="2", exact=True).click()
            assert page.url == reports[1].as_uri() and drawn_charts(page)
            page.locator(".kicker a").click()
            assert "Goodput against load" in drawn_charts(page)
            click_point(page, "m: P99 against load", 2)
            assert page.url == reports[2].as_uri()
        assert len(list(out.rglob("plotly*.js"))) == 1
        assert max(report.stat().st_size for report in reports) < 200_000

    def test_the_report_opens_alone_and_its_goodput_is_the_tables(self, swept, tmp_path):
        shutil.copy(swept[0] / "report.html", tmp_path)
        with browse(tmp_path / "report.html") as page:
            drawn_charts(page)
            line = figure(page, "Goodput").locator(".chart").evaluate("chart => chart.data[0]")
            rows = table(page, "Trials")
            assert line["y"] == pytest.approx([float(row["Goodput/s"]) for row in rows], rel=0.01)
            summaries = sorted(swept[0].glob("trials/*/summary.json"))
            measured = [json.loads(file.read_text())["workloads"]["m"]["goodput_rps"] for file in summaries]
            assert line["y"] == pytest.approx(measured)
            assert "--max-time" not in page.inner_text("body") + swept[1]
            assert (rows[0]["Note"], line["marker"]["size"][0]) == ("short", 6)
            assert line["marker"]["symbol"][2] != line["marker"]["symbol"][0]
            assert "going by the low end of the 95% range" in page.inner_text("main")
            assert re.search(r"\$[\d.]+ an hour, or \$[\d.]+ per million requests", page.inner_text("main"))
            assert fits_a_phone(page)
            assert page.locator(".scroll").last.evaluate("box => box.scrollWidth > box.clientWidth")
