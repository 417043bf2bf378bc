"""A request keeps the row of the trace that it came from."""

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.schedules.pacing import Pacer
from migload.load.schedules.rows import TraceRows, with_distinct_rows
from migload.load.schedules.schedule import arrival_plan
from migload.scenario.workload import Workload

SECONDS = np.random.default_rng(3).integers(0, 100, 600)


def played(tmp_path, until_s, workers=1, warmup_s=0, rate=None, **trace):
    """The time and the row of each measured request."""
    (path := tmp_path / "log.csv").write_text("timestamp_s\n" + "\n".join(map(str, SECONDS)))
    workload = Workload(
        model="m", rate=rate, arrivals={"trace": {"file": path, "kind": "timestamps", **trace}}
    )
    rows, plan = TraceRows(workload, 1).played, with_distinct_rows(arrival_plan(workload, 1))
    found = []
    for worker in range(workers):
        pacer, latest_s = Pacer(plan, warmup_s, worker, workers, batch=16), -1
        while latest_s < until_s:
            times_s = pacer.take() / 1e9 - warmup_s
            latest_s = times_s[-1]
            found += zip(times_s[times_s < until_s], rows[pacer.numbers() % len(rows)], strict=False)
    times_s, own = np.array(sorted(pair for pair in found if pair[0] > -1e-6)).T
    return times_s, own.astype(int)


@pytest.mark.parametrize("workers", [1, 3])
def test_every_row_is_played_once_at_its_time_however_many_share_it(tmp_path, workers):
    times_s, rows = played(tmp_path, 100, workers, warmup_s=7)
    assert sorted(rows) == list(range(600))
    assert (np.floor(times_s) == SECONDS[rows]).all()
    assert len(set(times_s)) == 600
    times_s, rows = played(tmp_path, 100, workers, warmup_s=7, spread=False)
    assert sorted(rows) == list(range(600))
    assert times_s == pytest.approx(SECONDS[rows], abs=1e-3)


def test_a_part_of_a_trace_and_its_spread(tmp_path):
    times_s, rows = played(tmp_path, 30, start="20s", length="30s")
    assert sorted(rows) == sorted(np.flatnonzero((SECONDS >= 20) & (SECONDS < 50)))
    assert (np.floor(times_s + 20) == SECONDS[rows]).all()


def test_a_part_that_cuts_a_step_has_the_same_rows_under_every_seed(tmp_path):
    (path := tmp_path / "log.csv").write_text("timestamp_s\n" + "\n".join(map(str, SECONDS)))
    workload = Workload(model="m", arrivals={"trace": {"file": path, "start": "20.5s", "length": "9s"}})
    assert len({tuple(TraceRows(workload, seed).played) for seed in range(10)}) == 1


def test_a_trace_that_repeats_and_begins_late_keeps_each_row_at_its_time(tmp_path):
    times_s, rows = played(tmp_path, 100, 2, rate=6, delay="30s")
    assert sorted(rows) == list(range(600))
    assert (np.floor(times_s - 30) % 100 == SECONDS[rows]).all()


def test_a_trace_that_repeats_repeats_its_rows(tmp_path):
    rows = played(tmp_path, 30, rate=60, scale="time")[1]
    assert list(rows[600:1200]) == list(rows[:600]) == list(np.argsort(SECONDS, kind="stable"))


@pytest.mark.parametrize("factor", [0.5, 3])
def test_at_another_volume_requests_take_the_rows_of_their_time(tmp_path, factor):
    times_s, rows = played(tmp_path, 100, 2, factor=factor, spread=False)
    assert len(rows) == pytest.approx(600 * factor, rel=0.15)
    assert np.abs(times_s - SECONDS[rows]).max() < (8 if factor > 1 else 1e-3)
    assert np.bincount(rows).max() <= (12 if factor > 1 else 1)


def test_a_series_has_no_rows_to_give(tmp_path):
    (path := tmp_path / "day.csv").write_text("time_s,rps\n0,5\n60,7\n120,6\n")
    with pytest.raises(BadInput, match="no row for each request"):
        TraceRows(Workload(model="m", arrivals={"trace": {"file": path}}), 1).played  # noqa: B018
