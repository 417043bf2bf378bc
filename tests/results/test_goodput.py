"""A request is good only within every bound, wherever goodput is given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from migload.load.outcomes import NEVER, Status
from migload.results.collect import Collector
from migload.results.manifest import EndpointInfo, Manifest, ServerEvent
from migload.results.records import ROW, Records
from migload.scenario.files import build_scenario, scenario_content

MS = 1_000_000
STAGES = {"stages": [{"rate": 100, "duration": "2s"}] * 2}


def collected(slo, *, chained=False, failing=(), events=()):
    """100 requests a second for 4 s. Each second's take 1 to 100 ms, after a first step of 10 ms."""
    rows = np.full(400, NEVER).astype(ROW)
    rows["workload"] = rows["error"] = rows["status"] = rows["late_ns"] = 0
    rows["endpoint"] = np.arange(400) // 200
    rows["scheduled_ns"] = rows["sent_ns"] = np.arange(400) * 10 * MS
    workloads, before = [{"model": "m", "arrivals": STAGES, "slo": slo}], rows[:0]
    if chained:
        workloads = [{"model": "first", "arrivals": STAGES}, {"model": "m", "after": "first", "slo": slo}]
        before = rows.copy()
        before["done_ns"] = before["sent_ns"] + 10 * MS
        before["status"][list(failing)] = Status.ERROR
        rows["workload"], rows["chain_ns"] = 1, before["scheduled_ns"]
        rows["scheduled_ns"] = rows["sent_ns"] = before["done_ns"]
    rows["done_ns"] = rows["sent_ns"] + (np.arange(400) * 37 % 100 + 1) * MS
    rows["first_ns"] = (rows["sent_ns"] + rows["done_ns"]) // 2
    manifest = Manifest(
        scenario=scenario_content(build_scenario({"workloads": workloads})),
        endpoints=[EndpointInfo(name=name, models=["first", "m"]) for name in "ab"],
        warmup_s=0,
        duration_s=4,
        complete=True,
        events=list(events),
    )
    return Collector(manifest, Records.from_rows(np.concatenate([before, np.delete(rows, list(failing))])))


@pytest.mark.parametrize(
    ("slo", "chained"),
    [
        ("p50=20ms,p99=1s", False),
        ("first_response.p90=10ms,p99=1s", False),
        ("p90=20ms,end_to_end.p99=1s", True),
        ("p99=1s,end_to_end.p90=30ms", True),
    ],
)
def test_a_missed_bound_that_is_not_the_highest_lowers_every_goodput(slo, chained):
    collector = collected(slo, chained=chained)
    summary, timeline = collector.summary, collector.timeline()
    result = summary.workloads["m"]
    assert (result.verdict, result.offered_rps, summary.goodput_rps) == ("missed", 100, 20)
    assert (result.goodput_rps, result.attainment) == (20, 0.2)
    assert result.attainment_interval[0] < 0.2 < result.attainment_interval[1] < 0.5
    assert [stage.goodput_rps for stage in result.stages] == [20, 20]
    assert [endpoint.workloads["m"].good for endpoint in summary.endpoints.values()] == [40, 40]
    for series in (timeline.workloads["m"], *timeline.chains.values()):
        assert (series.goodput_rps, series.attainment) == ([20] * 4, [0.2] * 4)


def test_a_broken_chain_lowers_attainment_whichever_bound_is_the_highest():
    summary = collected("p99=1s,end_to_end.p95=1s", chained=True, failing=range(0, 400, 10)).summary
    assert (summary.verdict, summary.workloads["m"].attainment, summary.goodput_rps) == ("missed", 0.9, 90)


def test_recovery_does_not_wait_for_every_request_to_beat_the_median():
    lost = ServerEvent(at_s=1, endpoint="a", kind="lost")
    (outage,) = collected("p50=60ms,p99=1s", events=[lost]).summary.outages
    assert outage.recovery_s == 0


@settings(max_examples=25, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from(["p50", "p99", "first_response.p90", "end_to_end.p75", "end_to_end.p99.9"]),
        st.integers(20, 130),
        min_size=1,
    )
)
def test_goodput_is_never_the_load_while_the_slo_is_missed(limits_ms):
    summary = collected(",".join(f"{key}={ms}ms" for key, ms in limits_ms.items()), chained=True).summary
    result = summary.workloads["m"]
    assert result.attainment == min(bound.attainment for bound in result.bounds)
    assert summary.verdict == "met" or summary.goodput_rps < summary.offered_rps
