"""The verdict so far, from the batches that engines would send."""

import numpy as np
import pytest

from migload.load.messages import RecordBatch
from migload.load.outcomes import NEVER, OPTIONAL, Status
from migload.results.collect import summarise
from migload.results.manifest import Manifest
from migload.results.records import ROW
from migload.run import scoreboard
from migload.run.live import Progress
from migload.run.statuses import final_statuses, status_line
from migload.scenario.files import build_scenario, scenario_content

CHAT = {"model": "chat", "api": "chat", "rate": 1, "slo": {"ttft": {"p90": "1s"}, "tpot": {"p90": "30ms"}}}


def rows(count, **columns):
    """Times are in seconds, under names without `_ns`."""
    made = np.zeros(count, ROW)
    for name in OPTIONAL:
        made[name] = NEVER
    for name, value in ({"sent": columns["scheduled"]} | columns).items():
        if name in ROW.names:
            made[name] = value
        else:
            made[f"{name}_ns"] = np.rint(np.multiply(value, 1e9))
    return made


class Page:
    def __init__(self, *workloads, workers=1, warmup=0):
        urls = [f"http://{host}:1/v1" if "api" in workloads[0] else f"{host}:1" for host in "ab"]
        self.scenario = build_scenario({"endpoints": urls, "warmup": warmup, "workloads": workloads})
        self.manifest = Manifest(
            scenario=scenario_content(self.scenario), endpoints=[{"name": u} for u in urls], warmup_s=warmup
        )
        self.progress = Progress(self.scenario, workers, 2, keep=False)
        self.board = scoreboard.Scoreboard(self.scenario, self.manifest, self.progress)

    def report(self, at_s, *ended, waiting=(), sent=0, times=1, worker=0, texts=0):
        """Each row of `waiting` stands for `times` requests."""
        ended, waiting = (np.concatenate([rows(0, scheduled=0), *parts]) for parts in (ended, waiting))
        size, at_ns = len(self.scenario.workloads), round(at_s * 1e9)
        counts = [sent] * size, (np.bincount(waiting["workload"], minlength=size) * times).tolist()
        self.progress.now_s = at_s
        batch = RecordBatch(
            worker, ended.tobytes(), [""], 0, at_ns, *counts, waiting.tobytes(), [texts] * size
        )
        self.board.add(batch, self.progress.add(batch))
        return self

    def bounds(self, *keys):
        return [tuple(bound[key] for key in keys) for bound in self.board.statuses()[-1]["bounds"]]


def streams(count, scheduled, tpot, done):
    tokens = round((done - scheduled - 0.1) / tpot) + 1
    times = {"scheduled": scheduled, "first": scheduled + 0.1, "done": done, "tpot": tpot, "gap": tpot}
    return rows(count, **times, output_tokens=tokens, asked_output_tokens=tokens)


def test_each_bound_shows_its_own_time_and_slowed_streams_miss_before_they_end():
    page = Page(CHAT).report(3, streams(10, 0.5, 0.02, 2.6))
    assert page.bounds("p50_ms", "attainment", "standing") == [(100, 1, "met"), (20, 1, "met")]
    page.report(9, waiting=[streams(10, 3, 0.3, 8.9)], times=3)
    assert page.bounds("p50_ms", "attainment", "standing") == [(100, 1, "met"), (300, 0.25, "missed")]
    assert status_line(9, 60, page.board.statuses(), None).endswith("per token P90 300 ms 25.00% MISSED")


def test_tokens_count_as_they_arrive():
    """Two tokens come in each event."""
    page, answer, rates = Page(CHAT), streams(1, 0, 0.01, 1.09), []
    answer["texts"] = 50
    for quarter, texts in enumerate([*range(0, 500, 100), *range(410, 450, 10), *[440] * 4]):
        page.report(2 + quarter / 4, *[answer] * (not quarter), texts=texts)
        rates.append(page.board.statuses()[0]["tokens_per_s"])
    assert rates[4::4] == [800, 80, 0]


def test_a_frozen_server_is_offered_every_workers_load_and_only_overdue_requests_miss():
    page = Page({"model": "m", "rate": 1, "slo": "p50=1s"}, workers=2, warmup=1)
    page.report(4, rows(3, scheduled=2, done=2.1), sent=40).report(4, worker=1, sent=40).board.statuses()
    waiting = [rows(4, scheduled=[0.5, 3, 3.5, 4.5], done=5)]
    page.report(5, waiting=waiting, sent=50).report(5, waiting=waiting, sent=70, worker=1)
    (status,) = page.board.statuses()
    assert (status["offered_rps"], status["scheduled"], status["attainment"]) == (24, 9, 3 / 7)


def test_an_open_stream_is_judged_on_its_first_response_and_its_gap():
    slo = {"first_response": {"p50": "1s"}, "gap": {"p50": "1s"}}
    stalled, unanswered = rows(1, scheduled=1, first=1.1, done=2, gap=3), rows(3, scheduled=1, done=5)
    page = Page({"model": "m", "rate": 1, "stream": True, "slo": slo}).report(
        5, waiting=[stalled, unanswered]
    )
    assert page.bounds("attainment") == [(0.25,), (0,)]


def test_a_chain_is_overdue_from_its_start_at_whichever_step_it_waits():
    page = Page({"model": "a", "rate": 1}, {"model": "b", "after": "a", "slo": {"end_to_end": {"p50": "2s"}}})
    ended = rows(1, scheduled=0.1, done=0.2), rows(1, workload=1, scheduled=0.2, done=0.4, chain=0.1)
    first, second = rows(2, scheduled=[1, 4], done=5), rows(1, workload=1, scheduled=4.9, done=5, chain=2)
    page.report(5, *ended, waiting=[first, second])
    assert page.bounds("p50_ms", "attainment") == [(3000, 1 / 3)]


def test_a_chain_counts_once_however_many_of_its_branches_wait_or_fail():
    branches = [{"model": name, "after": "a"} for name in "bc"]
    last = {"model": "d", "after": ["b", "c"], "slo": "end_to_end.p50=2s"}
    page = Page({"model": "a", "rate": 1}, *branches, last)
    both = rows(2, workload=[1, 2], scheduled=1.1, done=5, chain=1, chain_id=8)
    page.report(5, rows(1, workload=3, scheduled=0.2, done=0.4, chain=0.1, chain_id=7), waiting=[both])
    assert page.bounds("attainment") == [(0.5,)]
    both["status"][0] = Status.ERROR
    assert page.report(6, both[:1], waiting=[both[1:]]).bounds("attainment")[0] == (0.5,)
    both["status"][1] = Status.ERROR
    assert page.report(7, both[1:]).bounds("attainment")[0] == (0.5,)


@pytest.mark.parametrize("slo", [None, "end_to_end.ttft.p50=2s"])
def test_only_the_last_steps_first_token_ends_a_chains_wait(slo):
    page = Page(CHAT, {"name": "last", "model": "chat", "after": "chat", "slo": slo})
    early = rows(1, scheduled=4, first=4.1, done=5)
    page.report(5, waiting=[early, rows(1, workload=1, scheduled=4, first=4.5, done=5, chain=3)])
    status = page.board.statuses()[-1]
    assert [own["p50_ms"] for own in (*status["end_to_end"], *status["bounds"])] == [None, 1500]


def test_a_run_that_will_be_invalid_says_so_and_why():
    page = Page({"model": "m", "rate": 1, "slo": "p50=5s"})
    page.report(3, rows(20, scheduled=1, sent=2, late=1, done=2.1))
    assert page.bounds("attainment", "standing") == [(1, "invalid")]
    assert "The generator fell behind" in page.board.reasons[0]


@pytest.mark.parametrize(
    ("slo", "trouble"),
    [
        ("p50=5s", {"sent": 21, "late": 1, "done": 21.1}),
        ("p90=100ms", {"sent": 20.2, "late": 0.2, "done": 20.21}),
        ("p50=5s", {"done": 20.1, "status": Status.CANCELLED}),
    ],
)
def test_a_calm_run_is_seldom_summarised_and_yet_trouble_shows_at_once(monkeypatch, slo, trouble):
    lengths_s = []

    def noted(manifest, records):
        lengths_s.append(manifest.duration_s)
        return summarise(manifest, records)

    monkeypatch.setattr(scoreboard, "summarise", noted)
    monkeypatch.setattr(scoreboard, "_JUDGING_SHARE", np.inf)
    page = Page({"model": "m", "rate": 1, "slo": slo})
    for second in range(20):
        page.report(second + 1, rows(5, scheduled=second, done=second + 0.01))
        assert page.bounds("standing")[0] == ("met",)
    assert lengths_s == [1, 2, 4, 7, 11, 17]
    assert page.report(21.5, rows(20, scheduled=20, **trouble)).bounds("standing")[0] == ("invalid",)


@pytest.mark.parametrize("most_judged", [50, 10_000])
@pytest.mark.parametrize("seed", range(4))
def test_once_all_have_ended_the_page_and_the_report_agree(monkeypatch, seed, most_judged):
    monkeypatch.setattr(scoreboard, "_MOST_JUDGED", most_judged)
    monkeypatch.setattr(scoreboard, "_JUDGING_SHARE", np.inf)
    random = np.random.default_rng(seed)
    slo = {"p50": "100ms", "p90": "200ms", "first_response": {"p90": "90ms"}, "gap": {"p90": "50ms"}}
    page, played = Page({"model": "m", "rate": 1, "stream": True, "slo": slo}, warmup=2), []
    for second in range(12):
        size = random.choice([1, 80])
        start, took = second + random.random(size) / 2, random.exponential(0.06 + seed / 50, size)
        failed = Status.ERROR * (random.random(size) < 0.01)
        gaps_ns = np.where(random.random(size) < 0.5, NEVER, took * 0.3e9)
        played += [rows(size, scheduled=start, first=start + took / 2, done=start + took, status=failed)]
        played[-1]["gap_ns"] = gaps_ns
        shown = page.report(second + 1, played[-1]).bounds("label", "attainment", "standing")
    manifest = page.manifest.model_copy(update={"complete": True, "duration_s": 10})
    (final,) = final_statuses(page.scenario, summarise(manifest, page.progress.as_records(np.hstack(played))))
    assert shown == [(bound["label"], bound["attainment"], bound["standing"]) for bound in final["bounds"]]


def test_a_server_is_silent_from_its_last_answer_or_token_or_from_when_it_was_next_asked():
    page = Page(CHAT).report(3, streams(1, 0.5, 0.02, 2.6))
    assert page.progress.silent_s() == [0, 0]
    unanswered = rows(1, scheduled=8, done=9, endpoint=1)
    assert page.report(9, waiting=[streams(1, 3, 0.3, 5), unanswered]).progress.silent_s() == [4, 1]
    timed_out = rows(1, scheduled=8, done=18, endpoint=1, status=Status.TIMEOUT)
    page.report(19, timed_out, waiting=[rows(1, scheduled=17, done=19, endpoint=1)])
    assert page.progress.silent_s() == [0, 11]
