"""Plans for chains, checked by simulating them or by trying them on simulated servers."""

import numpy as np
import pytest

from migload import plan
from migload.planning.folder import planned_content
from migload.planning.plan import NoPlan, read_plan
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from support.brute_force import row

ROWS = [row("m", latency_ms=10), row("n", latency_ms=20)]


def chain(slo, first=None, more=(), **keys):
    workloads = [{"model": "m"} | (first or {"rate": 300}), {"model": "n", "after": "m", "slo": slo}, *more]
    return build_scenario({"workloads": workloads, "duration": 60} | keys)


def tried(scenario, planned, rows, scale=1):
    return simulate(build_scenario(planned_content(scenario, planned)).scaled(scale), Profile(rows)).summary()


def test_a_tighter_chain_takes_more_gpus_and_the_plan_holds_it(tmp_path):
    loose = plan(chain("p99=2s"), Profile(ROWS))
    scenario = chain("p99=2s,end_to_end.p99=110ms")
    tight = plan(scenario, Profile(ROWS), out=tmp_path)
    assert tight.fits and tight.gpu_count > loose.gpu_count == 2
    assert (tried(scenario, tight, ROWS).verdict, tried(scenario, loose, ROWS).verdict) == ("met", "missed")
    assert sum(tight.chains[0].budgets_ms.values()) == pytest.approx(110)
    assert 30 <= tight.predicted["n"].end_to_end_ms.p50 < tight.predicted["n"].end_to_end_ms.p99 <= 110
    assert (tight.predicted["m"].slo, tight.traffic["n"].mean_rps) == ("", 300)
    assert read_plan(tmp_path) == tight and "s budget" in (tmp_path / "report.html").read_text()


def test_a_step_with_a_tight_bound_of_its_own_leaves_the_rest_to_the_others():
    scenario = chain("end_to_end.p99=400ms", {"rate": 2000, "slo": "p99=40ms"})
    assert plan(scenario, Profile(ROWS)).chains[0].budgets_ms["n"] > 310


def test_a_bound_that_the_steps_cannot_share_names_their_times():
    with pytest.raises(NoPlan, match=r"at least 10.0 ms in 'm' and 20.0 ms in 'n'"):
        plan(chain("end_to_end.p99=25ms"), Profile(ROWS))


def test_the_bursts_of_a_batching_step_are_planned_for():
    rows = [row("m", batch=batch, latency_ms=100) for batch in (1, 64)] + [row("n", latency_ms=1)]
    scenario = chain("p99=12ms", {"rate": 300, "slo": "p99=1s"})
    planned = plan(scenario, Profile(rows))
    assert planned.fits and planned.models["n"].slices >= 4
    assert tried(scenario, planned, rows).verdict == "met"
    assert tried(scenario, planned, rows, planned.holds).workloads["n"].attainment > 0.98


def test_every_step_plays_the_same_peak(tmp_path):
    def trace(name, peak_at):
        rates = np.where(np.arange(30) == peak_at, 300, 30)
        (tmp_path / name).write_text(
            "time_s,Requests/s\n" + "".join(f"{60 * m},{r}\n" for m, r in enumerate(rates))
        )
        return {"arrivals": {"trace": {"file": str(tmp_path / name)}}}

    beside = {"name": "index", "model": "m", "slo": "p99=1s"} | trace("index.csv", 25)
    scenario = chain("end_to_end.p99=300ms", trace("search.csv", 10), [beside])
    planned = plan(scenario, Profile(ROWS), headroom="10%")
    assert planned.fits and planned.traffic["n"].peak_rps == planned.models["n"].rate == pytest.approx(300)
    summary = tried(scenario, planned, ROWS)
    rates = [result.offered_rps for result in summary.workloads.values()]
    assert (summary.verdict, rates) == ("met", pytest.approx([300, 300, 30], rel=0.05))


def test_the_ranges_of_a_plan_on_assumed_times_say_so(tmp_path):
    rows = [each.model_copy(update={"drift": 0.05}) for each in ROWS]
    plan(chain("end_to_end.p99=300ms", {"rate": 20}), Profile(rows), assume={"h100-80gb": "2x"}, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "95% range (assumed)" in page and "n, end to end" in page


def test_branches_share_the_misses_and_each_step_is_sized_for_its_share():
    rows = [*ROWS, row("o", latency_ms=20), row("p", latency_ms=5)]
    workloads = [{"model": "m", "rate": 300}, {"model": "n", "after": "m"}]
    workloads.append({"model": "o", "after": "m", "share": "30%"})
    workloads.append({"model": "p", "after": ["n", "o"], "share": "50%", "slo": "end_to_end.p90=100ms"})
    planned = plan(scenario := build_scenario({"workloads": workloads, "duration": 60}), Profile(rows))
    m, n, o, p = planned.chains[0].budgets_ms.values()
    assert (n, m + n + p, planned.chains[0].percentiles) == (o, pytest.approx(100), {"n": 95, "o": 95})
    rates = pytest.approx([300, 300, 90, 150], rel=0.03)
    assert [planned.models[name].rate for name in "mnop"] == rates
    assert [planned.traffic[name].mean_rps for name in "mnop"] == rates
    summary = tried(scenario, planned, rows)
    assert (summary.verdict, [result.offered_rps for result in summary.workloads.values()]) == ("met", rates)
