"""`profile import`, and the charts of a profile."""

import json

import pytest
from typer.testing import CliRunner

from migload.cli.profile import app
from migload.common.errors import BadInput
from migload.profiles.report import charts_of, write_profile_report
from migload.profiles.rows import ProfileRow, read_profile
from support.browser import browse, drawn_charts, fits_a_phone

TABLE = """Mig instance,Batch size,Workload Number,Throughput,Latency
1,1,1,100,0.010
1,2,1,125,0.016
1,4,1,200,0.050
2,1,1,200,0.005
"""


def importing(path, out, *more, kind="parvagpu"):
    args = ["profile", "import", "--format", kind, path, "--gpu-type", "a100-80gb", "--out", out, *more]
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def rows(model="m"):
    return [
        ProfileRow(
            model=model,
            gpu_type="a100-80gb",
            slice=f"{size}g",
            batch=batch,
            power_limit_w=limit,
            latency_ms=8 * batch / size,
            energy_j_per_sample=(limit or 400) / 100 / batch,
            origin="made-up",
        )
        for size in (1, 2)
        for batch in (1, 4)
        for limit in (None, 200, 300)
    ]


def test_an_import_shows_its_warnings_and_writes_charts_beside_the_profile(tmp_path):
    (table := tmp_path / "net.csv").write_text(TABLE)
    shown = " ".join(importing(table, tmp_path / "new" / "p.csv").split())
    assert "net.csv:4 (net, 1g.10gb, batch 4, 1 processes): latency and throughput disagree" in shown
    assert "4 points of net on 1g.10gb and 2g.20gb, imported: 1 suspect." in shown
    assert [row.latency_ms for row in read_profile(tmp_path / "new" / "p.csv")] == [10, 16, 20, 5]
    page = (tmp_path / "new" / "p.html").read_text()
    assert "Throughput by batch size" in page
    assert "disagree" in page


def test_an_import_overwrites_nothing(tmp_path):
    (table := tmp_path / "net.csv").write_text(TABLE)
    with pytest.raises(BadInput, match="overwrites nothing"):
        importing(table, table)
    assert table.read_text() == TABLE


def test_migperf_tables_come_in_as_inference_and_training(tmp_path, shared_data):
    shown = json.loads(importing(shared_data / "migperf", tmp_path / "p.csv", "--json", kind="migperf"))
    assert {row["task"] for row in shown["rows"]} == {"inference", "training"}
    assert any("not batch / latency" in warning for warning in shown["warnings"])


def test_each_chart_varies_one_thing_and_what_was_not_measured_has_none():
    charts = {chart.title: chart.traces for chart in charts_of(rows()) if chart.traces}
    lines = {title: [(line["name"], line["x"], line["y"]) for line in own] for title, own in charts.items()}
    assert lines["Latency by batch size"] == [("1g.10gb", [1, 4], [8, 32]), ("2g.20gb", [1, 4], [4, 16])]
    assert lines["Throughput by batch size"][1][2] == [250, 250]
    assert lines["Energy by batch size"][0][2] == [4, 1]
    assert lines["Energy by power limit (batch 4)"][0][1:] == ([200, 300], [0.5, 0.75])
    assert not any("Memory" in title for title in charts)


@pytest.mark.slow
def test_the_report_draws_in_a_browser_and_names_stay_text(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    write_profile_report(rows(name), [], tmp_path / "p.html")
    with browse(tmp_path / "p.html") as page:
        assert len(drawn_charts(page)) == 5
        assert f"12 points of {name} on 1g.10gb and 2g.20gb, made-up." in page.inner_text("body")
        assert fits_a_phone(page)
