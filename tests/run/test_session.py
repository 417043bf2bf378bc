"""The supervisor's side of a run, with a script in place of Locust."""

import signal
from dataclasses import replace

import pytest

from migload.common.channel import Closed
from migload.common.errors import CannotMeasure, Exit
from migload.load import messages
from migload.results.manifest import Manifest
from migload.run.active import ActiveRun, Interrupted
from migload.run.session import RunResources, Session
from migload.scenario.files import build_scenario, scenario_content
from migload.telemetry.power.meter import PowerMeter
from support.locusts import batch

SCENARIO = build_scenario(
    {
        "endpoints": ["h:1"],
        "warmup": 0,
        "duration": 2,
        "workloads": [{"model": "m", "rate": 1, "slo": "p50=1s"}],
    }
)
READY, RECORDS = messages.AllReady(1), batch(10, 20)
FINISHED = messages.Finished(0, scheduled=2, end_ns=2 * 10**9)


class Script:
    """Gives one message for each turn of the session. A function among them is called."""

    def __init__(self, steps):
        self.heard, self._steps = [], list(steps)

    def send(self, message):
        self.heard.append(message)

    def receive(self, timeout_s):
        if timeout_s == 0:
            return None
        if not self._steps:
            raise Closed
        step = self._steps.pop(0)
        return step() if callable(step) else step

    @property
    def stops(self):
        return [message for message in self.heard if isinstance(message, messages.Stop)]


def play(folder, script, duration_s=2, scenario=SCENARIO):
    manifest = Manifest(
        scenario=scenario_content(scenario), endpoints=[{"name": "h:1"}], duration_s=duration_s
    )
    run = ActiveRun(folder, manifest)
    session = Session(script, run, scenario, RunResources(PowerMeter(), quiet=True))
    with run.recording():
        run.begin(manifest)
        session.prepare(messages.Prepare({}, [], 0))
        session.run(lambda _: None)
    return run.result


def test_a_run_ends_when_its_last_engine_has_finished(tmp_path):
    run = play(tmp_path, script := Script([READY, RECORDS, FINISHED]))
    assert (run.summary.complete, run.summary.verdict, run.summary.workloads["m"].ok) == (True, "met", 2)
    assert script.stops == []


def test_a_signal_waits_for_the_last_records_and_then_interrupts(tmp_path):
    script = Script([READY, lambda: signal.raise_signal(signal.SIGINT), RECORDS, FINISHED])
    with pytest.raises(Interrupted) as caught:
        play(tmp_path, script)
    summary = caught.value.run.summary
    assert (summary.exit_status(), summary.workloads["m"].ok) == (Exit.INTERRUPTED, 2)
    assert [stop.at_ns for stop in script.stops] == [0]


@pytest.mark.parametrize(
    ("planned", "duration_s", "complete"), [(True, 2, True), (False, None, True), (False, 2, False)]
)
def test_a_stop_completes_a_run_only_if_it_was_planned_or_the_run_had_no_end(
    tmp_path, planned, duration_s, complete
):
    run = play(tmp_path, script := Script([READY, RECORDS, messages.Halt(planned), FINISHED]), duration_s)
    (stop,) = script.stops
    assert (run.summary.complete, stop.drain_s is None) == (complete, complete)


def test_a_lost_worker_stops_the_others_and_makes_the_run_invalid(tmp_path):
    script = Script([messages.AllReady(2), RECORDS, messages.Failed(1, "it was killed"), FINISHED])
    summary = play(tmp_path, script).summary
    assert (summary.verdict, len(script.stops)) == ("invalid", 1)
    assert "worker 1 was lost: it was killed" in summary.reasons[0]


def test_locusts_death_keeps_the_records_and_is_no_verdict(tmp_path):
    summary = play(tmp_path, Script([READY, RECORDS])).summary
    assert (summary.exit_status(), summary.workloads["m"].ok) == (Exit.NOT_MEASURED, 2)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [([], "ended before"), ([None], "did not answer"), ([messages.Failed(0, "no CA")], "no CA")],
)
def test_workers_that_do_not_start_are_named_as_the_cause(tmp_path, steps, cause):
    with pytest.raises(CannotMeasure, match=cause):
        play(tmp_path, Script(steps))


@pytest.mark.parametrize(("end_s", "faults"), [(6, 0), (4, 1)])
def test_a_prolonged_warmup_is_stored_and_an_engine_that_missed_it_spoils_the_run(tmp_path, end_s, faults):
    waiting = batch(1600, scheduled_s=0.0).rows
    report = replace(batch(), at_ns=1_600_000_000, scheduled=[1], open_counts=[1], open_rows=waiting)
    script = Script([READY, report, replace(FINISHED, scheduled=0, end_ns=end_s * 10**9)])
    run = play(tmp_path, script, scenario=SCENARIO.model_copy(update={"warmup": 2.0}))
    assert messages.Prolong(4) in script.heard
    assert (run.summary.warmup_s, len(run.manifest.faults)) == (4, faults)


def test_a_run_at_so_low_a_rate_that_it_sent_nothing_says_so(tmp_path):
    summary = play(tmp_path, Script([READY, replace(FINISHED, scheduled=0)])).summary
    assert summary.verdict == "invalid" and "No request fell in the measured time" in summary.reasons[0]
