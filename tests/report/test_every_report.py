"""What holds for every kind of report."""

import html
import json
import re

import pytest

import migload
from support.browser import LAPTOP, browse, drawn_charts, fits_a_phone
from support.links import walk
from support.reports import COMMANDS, run_command, write_inputs

pytestmark = pytest.mark.slow

OF_A_SCENARIO = {
    "simulation": ["5.00 requests/s", "after embed", "ttft p95 <= 150ms", "1g.10gb"],
    **{
        kind: ["150 requests/s", "p95 <= 60ms", "1g.10gb"]
        for kind in ("capacity", "sweep", "comparison", "peak")
    },
    **{kind: ["600 requests/s", "p95 <= 60ms", "bert", "ranker"] for kind in ("plan", "confirmation")},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("reports"))
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    return {kind: run_command(folder, f"{line} --out {kind}") for kind, line in COMMANDS.items()}


@pytest.fixture(scope="module")
def pages(folder, printed):
    run_command(folder, "profile merge profile.csv --out merged.csv")
    run_command(folder, "diff capacity sweep --html diff.html")
    others = {
        "profile": "merged.html",
        "diff": "diff.html",
        "run": next(folder.glob("conf*/**/run-1/*.html")),
    }
    return {kind: folder / kind / "report.html" for kind in COMMANDS} | {
        k: folder / f for k, f in others.items()
    }


@pytest.fixture(scope="module")
def browser(folder):
    (blank := folder / "blank.html").touch()
    with browse(blank, within=folder) as page:
        yield page


def text_of(report):
    body = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", report.read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def warnings_in(terminal):
    return {" ".join(text.split()) for text in re.findall(r"(?m)^Warning: (.*(?:\n  \S.*)*)", terminal)}


@pytest.mark.parametrize("kind", [*COMMANDS, "run", "profile", "diff"])
def test_it_opens_offline_on_a_laptop_and_on_a_phone(browser, pages, kind):
    browser.set_viewport_size(LAPTOP)
    browser.goto(pages[kind].as_uri())
    assert browser.text_content("h1")
    assert kind in ("diff", "peak", "plan", "confirmation") or drawn_charts(browser)
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert fits_a_phone(browser)
    if kind == "comparison":
        assert browser.locator("th[data-in-view]").nth(3).text_content().startswith("Capacity")


@pytest.mark.parametrize("kind", COMMANDS)
def test_it_states_its_command_and_conditions_and_every_warning(pages, printed, kind):
    text = text_of(pages[kind])
    expected = [f"migload {COMMANDS[kind]}", *OF_A_SCENARIO.get(kind, ()), *warnings_in(printed[kind])]
    assert [part for part in expected if part not in text] == []
    assert kind not in OF_A_SCENARIO or warnings_in(printed[kind])


def test_warnings_outlast_ctrl_c_a_new_report_and_a_resumed_study(folder):
    command, report = "capacity tensors.yaml --emulate profile.csv --max-time 12s", folder / "cut/report.html"
    given = warnings_in(run_command(folder, f"{command} -t 4s --out cut", ctrl_c_at_s=1))
    (unused,) = (warning for warning in given if warning.startswith("-t has no effect"))
    assert json.loads((folder / "cut/capacity.json").read_text())["interrupted"]
    report.unlink()
    assert warnings_in(run_command(folder, "report cut")) == given
    assert [warning for warning in given if warning not in text_of(report)] == []
    run_command(folder, f"{command} --resume --out cut")
    assert text_of(report).count(unused) == 1
    assert f"Before the study was resumed: {unused}" in text_of(report)


def test_each_figure_equals_the_runs_that_it_leads_to(pages):
    walked = {kind: walk(report) for kind, report in pages.items()}
    assert [fault for _, faults in walked.values() for fault in faults] == []
    linked = ("simulation", "capacity", "sweep", "comparison", "confirmation", "run", "diff")
    assert [kind for kind in linked if walked[kind][0] < 20] == []


def test_a_wrong_figure_and_a_broken_link_are_found(folder, pages):
    content, altered = pages["sweep"].read_text(), folder / "sweep" / "altered.html"
    goodput = json.loads((folder / "sweep/capacity.json").read_text())["trials"][0]["workloads"]["ranker"]
    shown = f">{goodput['goodput_rps']:.1f}<"
    altered.write_text(content.replace(shown, f">{goodput['goodput_rps'] + 0.1:.1f}<"))
    assert any("'Goodput /s' shows" in fault for fault in walk(altered)[1])
    altered.write_text(content.replace("trials/001", "trials/009"))
    assert "which is not there" in walk(altered)[1][0]


@pytest.mark.parametrize("kind", COMMANDS)
def test_it_opens_in_python_with_its_table(folder, printed, kind):
    result = migload.open(folder / kind)
    assert len(result.to_pandas()) == len(result.to_polars()) > 0
    assert f"{folder / kind / 'report.html'}" in html.unescape(result._repr_html_())
