"""Locust's web UI in headless Chromium. The tests of a class share one Locust, as a user's tests would."""

import json
import os
import re
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from migload.common.processes import free_port, is_listening
from migload.common.wording import number
from migload.results.folder import open_run
from support.browser import LAPTOP, PHONE, browse, drawn_charts, fits_a_phone, table
from support.commands import ROOT, finish, migload, start, wait_until
from support.nvml import Host
from support.queue_server import queue_server
from support.token_server import token_server

pytestmark = pytest.mark.slow

NAME = "<script>alert(1)</script>"
RED = "rgb(194, 47, 53)"
WAIT_MS = 90_000


class WebUi:
    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def state(self):
        return self.page.request.get(f"{self.url}slo/state").json()

    def button(self, name):
        """A phone has the header's buttons in a drawer."""
        menu = self.page.get_by_role("button", name="menu")
        if name in ("New", "Edit", "Stop") and menu.is_visible():
            menu.click()
        self.page.get_by_role("button", name=name, exact=True).click()

    def fill(self, **fields):
        for summary in self.page.locator('form [aria-expanded="false"].MuiAccordionSummary-root').all()[::-1]:
            summary.click()
        for name, value in fields.items():
            if self.values(name) != [value]:
                self.page.locator(f'form input[name="{name}"]').fill(value)

    def values(self, *names):
        return [self.page.locator(f'form input[name="{name}"]').input_value() for name in names]

    def holds(self, name, value):
        expect(self.page.locator(f'form input[name="{name}"]')).to_have_value(value, timeout=WAIT_MS)

    def refused(self, submit, field, value, pattern):
        """The message must come under that field, in view, with the form still open."""
        (before,) = self.values(field)
        self.fill(**{field: value})
        self.button(submit)
        control = self.page.locator(f'.MuiFormControl-root:has([name="{field}"])')
        expect(control.get_by_role("alert").filter(has_text=re.compile(pattern))).to_be_in_viewport(
            timeout=WAIT_MS
        )
        self.fill(**{field: before})

    def header(self, text):
        self.page.locator("header", has_text=text).wait_for()

    def legend(self, title):
        chart = self.page.locator(f'#slo-charts > [aria-label="{title}"]')
        chart.locator(".trace .point").first.wait_for()
        return chart.locator(".legendtext").all_text_contents()

    def open_form(self):
        if not self.page.locator("form").count():
            self.button("New")
        self.page.locator("form").wait_for()

    def start(self, **fields):
        self.open_form()
        usual = {"scenario": "scenario.yaml", "runTime": "", "slo": "", "rate": "", "rateScale": "1"}
        self.fill(**usual | {"userCount": "1"} | fields)
        self.earlier = self.state()["reports"]
        self.button("Start")
        self.page.get_by_role("tab", name="SLO").click()

    def edit(self, **fields):
        self.button("Edit")
        self.fill(**fields)
        self.button("Update")
        self.page.locator("form").wait_for(state="detached")

    def says(self, part, pattern):
        self.page.locator(f"#slo-{part}", has_text=re.compile(pattern)).wait_for()

    def finished(self):
        self.page.locator("#slo-reports p").nth(len(self.earlier)).wait_for(state="attached")
        self.header("stopped")
        return open_run(Path(self.state()["report"]).parent)

    def rows(self):
        return table(self.page)


@contextmanager
def web_ui(folder, scenario, *flags):
    (folder / "scenario.yaml").write_text(json.dumps(scenario))
    port = free_port()
    locust = start("locust", "--scenario", "scenario.yaml", "--web-port", port, *flags, cwd=folder)
    try:
        wait_until(lambda: is_listening("127.0.0.1", port))
        with browse(url := f"http://127.0.0.1:{port}/") as page:
            yield WebUi(page, url, folder)
    finally:
        locust.send_signal(signal.SIGINT)
        finish(locust)


class TestOnRunningServers:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with queue_server(delay_s=0.005, workers=0, models=(NAME, "b")) as running:
            yield running

    @pytest.fixture(scope="class")
    @classmethod
    def ui(cls, server, tmp_path_factory):
        folder = tmp_path_factory.mktemp("web")
        workloads = [{"model": NAME, "rate": 40, "slo": "p90=1s"}, {"model": "b", "rate": 10}]
        scenario = {"warmup": 0, "duration": 2, "timeout": "10m", "workloads": workloads}
        with pytest.MonkeyPatch.context() as monkeypatch:
            Host(folder, monkeypatch, "a100-80gb").gpu.base_w = 123
            with web_ui(folder, scenario | {"endpoints": [{"url": server.url, "gpu": 0}]}) as opened:
                yield opened

    def test_a_bad_value_gets_a_message_at_its_field_and_starts_nothing(self, ui):
        before = ui.state()["state"]
        ui.open_form()
        for field, value, pattern in [
            ("userCount", "0", "whole number of users"),
            ("host", "a:b:c", "a:b:c"),
            ("runTime", "soon", "soon"),
            ("slo", "p99=50", "needs a unit"),
            ("rateScale", "abc", "not 'abc'"),
        ]:
            ui.refused("Start", field, value, pattern)
        bad = {"spawn_rate": 0, "scenario": "none.yaml", "layout": "x", "model": "x", "rate": "-1"}
        bad |= {"concurrency": "1:4", "shape": "x", "batch": "0", "input_data": "none.json", "warmup": "x"}
        for field, value in bad.items():
            answer = ui.page.request.post(f"{ui.url}swarm", form={field: value}).json()
            assert (answer["success"], answer["field"]) == (False, field)
        assert ui.state()["state"] == before

    def test_the_rates_label_says_that_each_workload_gets_it(self, ui):
        ui.open_form()
        label = ui.page.locator("label", has_text=re.compile(r"^Rate \(")).first.text_content()
        assert "for each workload" in label

    def test_every_bound_a_clock_and_the_verdict_show_on_any_tab_with_live_power(self, ui):
        ui.start(runTime="10m", slo="p50=1ms,p99=5min")
        ui.page.get_by_role("cell", name="missed").first.wait_for()
        shown = [(row["Workload"], row["SLO"], row["Standing"]) for row in ui.rows()[:2]]
        assert shown == [(NAME, "p50 <= 1ms", "missed"), (NAME, "p99 <= 300s", "met")]
        assert ui.legend("Attainment so far (%)")[0] == f"{NAME}: p50 <= 1ms"
        assert ui.legend("Power (W)") == ["all GPUs"]
        assert float(ui.page.text_content("#slo-power").split()[1]) == pytest.approx(123, rel=0.2)
        ui.page.get_by_role("tab", name="Statistics").click()
        ui.page.locator("#slo-panel").wait_for(state="hidden")
        ui.says("clock", r"\d+ s gone, 9 min \d+ s left")
        verdict = ui.page.locator("#slo-verdict")
        assert (verdict.inner_text(), verdict.is_visible()) == ("SLO missed so far", True)
        assert verdict.evaluate("chip => getComputedStyle(chip).backgroundColor") == RED
        ui.button("Stop")
        assert [bound.met for bound in ui.finished().summary.workloads[NAME].bounds] == [False, True]

    def test_edits_apply_or_are_refused_a_frozen_server_misses_and_stop_is_explained(self, ui, server):
        ui.start(runTime="10m", rateScale="2", userCount="3")
        ui.says("verdict", "^SLO met so far")
        ui.says("notice", "The number of users does not set this load")
        ui.button("Edit")
        ui.refused("Update", "rate", "500", "Rate cannot change during a test")
        ui.refused("Update", "userCount", "5", "does not set this load.*Use Rate Scale")
        ui.fill(rateScale="4")
        ui.button("Update")
        wait_until(lambda: ui.state()["workloads"][0]["offered_rps"] > 130)
        os.kill(server.pid, signal.SIGSTOP)
        try:
            ui.says("verdict", "SLO missed so far")
        finally:
            os.kill(server.pid, signal.SIGCONT)
        ui.button("Stop")
        ui.finished()
        ui.says("verdict", "Partial: SLO (met|missed) so far")
        ui.says("answer", "The run ended early, after")
        ui.says("notice", r"from 0.0 s, .* with Rate Scale 2; from .* with Rate Scale 4\.")
        for _ in range(2):
            assert ui.legend("Offered requests a second") == [NAME, "b"]
            ui.open_form()
            assert ui.values("runTime", "rateScale", "userCount", "rate") == ["10m", "2", "3", ""]
            ui.page.reload()

    def test_a_phone_shows_the_first_token_at_the_bounds_own_percentile(self, ui):
        workload = {"model": "plain", "rate": 5, "turns": 2, "prompt_tokens": 20, "output_tokens": 4}
        workload["body"] = {"ttft_ms": 100, "tpot_ms": 30}
        workload["slo"] = {"ttft": {"p95": "50ms"}, "tpot": {"p50": "5s"}}
        with token_server(remember=False) as server:
            scenario = {"warmup": 0, "endpoints": [server.url], "workloads": [workload]}
            (ui.folder / "chat.yaml").write_text(json.dumps(scenario))
            ui.start(scenario="chat.yaml")
            ui.page.set_viewport_size(PHONE)
            ui.says("answer", r"a first token within 50 ms, and needs 95%. The latest first token P95 is \d")
            assert ui.legend("Time to first token (ms)") == ["plain: first token P95"]
            row = ui.page.get_by_role("row", name=re.compile("plain.*p95", re.IGNORECASE))
            expect(row.get_by_role("cell", name="missed")).to_be_in_viewport(ratio=1, timeout=WAIT_MS)
            wait_until(lambda: ui.page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
            ui.button("Stop")
            ui.page.set_viewport_size(LAPTOP)
            first = ui.finished().summary.workloads["plain"].ttft_ms
        wait_until(lambda: ui.rows()[0]["At its percentile"] == number(first.p95, "ms"))

    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, ui):
        ui.start(runTime="1", rate="20")
        first = ui.finished()
        ui.start(runTime="", rate="30", slo="p90=2s")
        return first, ui.finished()

    def test_a_run_time_that_is_cleared_is_gone_and_the_end_shows_the_whole_run(self, ui, runs):
        first, run = runs
        result = run.summary.workloads[NAME]
        assert (first.summary.duration_s, run.summary.duration_s) == (1, 2)
        ui.says("scope", "the whole measured time")
        wait_until(lambda: ui.rows()[0]["Requests"] == str(result.scheduled))
        assert ui.rows()[0]["Offered /s"] == f"{result.offered_rps:.1f}"
        wait_until(lambda: ui.rows()[0]["At its percentile"] == number(result.latency_ms.p90, "ms"))
        ui.says("power", r"Power: 1\d\d W on average")

    def test_each_test_keeps_its_report_whose_command_makes_the_same_run(self, ui, runs):
        lines = ui.page.locator("#slo-reports p").all()[-2:]
        for line, run in zip(lines, runs, strict=True):
            assert line.text_content().endswith(f" in {run.folder}")
            report = ui.page.request.get(ui.url + line.locator("a").get_attribute("href")).text()
            assert report == (run.folder / "report.html").read_text()
        report = ui.page.context.browser.new_page(viewport=LAPTOP)
        report.goto(f"{ui.url}slo/report.html")
        assert "Power of each physical GPU" in drawn_charts(report)
        power = report.locator("section", has=report.get_by_role("heading", name="Power", exact=True))
        assert re.search(r"1\d\d W mean.*J per good request \(nvml\)", power.inner_text())
        assert power.get_by_role("cell", name="the GPU's counter").count() and fits_a_phone(report)
        program, *words = shlex.split(report.locator("pre").first.inner_text())
        report.close()
        assert program == "migload"
        migload(*words, "--out", ui.folder / "again", cwd=ui.folder)
        assert open_run(ui.folder / "again").manifest.scenario == runs[1].manifest.scenario


def test_with_workers_each_tab_shows_what_is_in_force_and_the_run_keeps_what_was_sent(tmp_path):
    (tmp_path / "log.csv").write_text("time_s\n" + "\n".join(str(i / 20) for i in range(12_000)))
    workloads = [
        {"name": "each", "rate_per_user": 10, "arrivals": "constant"},
        {"name": "next", "after": "each"},
        {"name": "logged", "arrivals": {"trace": "log.csv"}},
        {"name": "closed", "concurrency": 1},
    ]
    with queue_server(delay_s=0.05, workers=0) as server, queue_server(models=["another"]) as other:
        scenario = {
            "warmup": 0,
            "endpoints": [server.url],
            "workloads": [w | {"model": "m"} for w in workloads],
        }
        with web_ui(tmp_path, scenario, "--processes", 2, "--out", "out", "-t", "9m") as ui:
            wait_until(lambda: ui.page.request.get(f"{ui.url}worker-count").json()["worker_count"] == 2)
            tab = WebUi(ui.page.context.browser.new_page(viewport=LAPTOP), ui.url, tmp_path)
            tab.page.set_default_timeout(WAIT_MS)
            tab.page.goto(ui.url)
            assert ui.values("runTime") == ["540s"]
            ui.fill(host=other.url)
            ui.button("Start")
            ui.says("error", "another")
            ui.header("stopped")

            tab.open_form()
            tab.holds("host", other.url)
            tab.start(host="", runTime="9m", userCount="2", spawnRate="100", rateScale="2")
            ui.header(server.url)
            wait_until(lambda: (ui.state()["elapsed_s"] or 0) > 1)
            tab.says("notice", "'closed' keeps 2 in flight")
            tab.button("Edit")
            ui.edit(rateScale="3")
            tab.holds("rateScale", "3")
            tab.fill(rateScale="9")
            ui.edit(userCount="3", rateScale="4")
            tab.holds("userCount", "3")
            assert tab.values("rateScale") == ["9"]
            tab.page.keyboard.press("Escape")
            edited_s = ui.state()["elapsed_s"]
            wait_until(lambda: ui.state()["elapsed_s"] > edited_s + 2)
            tab.button("Edit")
            assert tab.values("userCount", "rateScale") == ["3", "4"]
            ui.button("Stop")
            run = tab.finished()

            tab.start(model="closed", runTime="9m")
            tab.says("state", "measuring")
            tab.button("Edit")
            tab.refused("Update", "rateScale", "2", "cannot change a concurrency")
    assert run.folder == tmp_path / "out"
    first, *_, last = run.manifest.loads
    assert (first.scale, last.scale, last.users, run.manifest.rate_scale) == (1, 2, 3, 2)
    sent = run.records().between(last.at_s + 0.6, run.summary.duration_s)
    each, _, logged, _ = np.bincount(sent.workload) / (run.summary.duration_s - last.at_s - 0.6)
    assert (each, logged) == (pytest.approx(120, rel=0.05), pytest.approx(80, rel=0.35))
    assert run.summary.workloads["next"].scheduled == run.summary.workloads["each"].ok
    told = "with Rate Scale 4 and 3 users. The concurrency of 'closed' stayed the same."
    assert told in (run.folder / "summary.md").read_text().replace("\\", "")


def test_host_is_refused_under_emulation_and_stop_ends_a_second_test_as_it_starts(tmp_path):
    workloads = [{"model": "resnet50", "rate": 20, "slo": "p99=1s"}]
    scenario = {"warmup": 0, "duration": 1, "workloads": workloads, "layouts": {"one": "7g.80gb"}}
    with web_ui(tmp_path, scenario, "--emulate", ROOT / "examples/made-up-profile.csv") as ui:
        ui.open_form()
        ui.refused("Start", "host", "127.0.0.1:1", "Clear Host")
        ui.start()
        first = ui.finished()
        assert first.summary.complete
        report = ui.page.context.browser.new_page()
        report.goto(f"{ui.url}slo/report.html")
        assert "made up" in report.locator(".notices").first.inner_text()
        report.close()
        ui.start(runTime="10m")
        wait_until(lambda: ui.state()["state"] != "finished")
        ui.button("Stop")
        wait_until(lambda: ui.state()["state"] == "finished")
