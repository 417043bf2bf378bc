import json

import numpy as np
import pytest

from migload import plan
from migload.load.schedules.schedule import mean_rate, on_its_own
from migload.planning.demand.peaks import busiest_stretches
from migload.planning.folder import planned_content
from migload.profiles.curves import Profile
from migload.profiles.rows import write_profile
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from support.brute_force import row
from support.commands import migload
from support.scenarios import write_scenario

# A 1g slice sustains 100 requests a second, and about 72 within the SLO.
ROWS = [row(), row(model="n")]
SLO = {"p99": "100ms"}


def wave(low, high, peak_hour):
    return low + (high - low) * np.exp(-(((np.arange(1440) / 60 - peak_hour) / 1.5) ** 2))


def export(folder, name="day.csv", start="2025-06-13T00:00", **columns):
    dates = (np.datetime64(start) + np.arange(1440)).astype(str)
    rows = (
        ",".join([date, *(f"{rate:.2f} req/s" for rate in rates)])
        for date, *rates in zip(dates, *columns.values(), strict=True)
    )
    (folder / name).write_text(",".join(["Time", *columns]) + "\n" + "\n".join(rows))
    return {"trace": {"file": str(folder / name)}}


def log(folder, *stretches):
    """Poisson requests for each (start, end, rate)."""
    random = np.random.default_rng(1)
    times_s = np.concatenate(
        [random.uniform(a, b, random.poisson((b - a) * rate)) for a, b, rate in stretches]
    )
    (folder / "log.csv").write_text("time_s\n" + "\n".join(map(str, np.sort(times_s))))
    return {"trace": {"file": str(folder / "log.csv")}}


def workload(**keys):
    return {"model": "m", "slo": SLO} | keys


def planned(*workloads, rows=ROWS, **keys):
    scenario = build_scenario({"workloads": workloads} | keys)
    result = plan(scenario, Profile(rows))
    return result, build_scenario(planned_content(scenario, result))


def test_a_day_is_planned_for_its_peak_whatever_the_duration(tmp_path):
    result, replay = planned(workload(arrivals=export(tmp_path, m=wave(200, 1800, 14))), duration=60)
    assert result.gpu_count == planned(workload(rate=1800))[0].gpu_count == 4
    traffic = result.traffic["m"]
    assert (traffic.mean_rps, traffic.peak_rps) == pytest.approx((wave(200, 1800, 14).mean(), 1800), rel=1e-4)
    assert result.models["m"].stretch.date == traffic.trace.peak_date == "2025-06-13 14:00:00"
    assert (replay.duration, mean_rate(replay.workloads[0])) == pytest.approx((60, 1800))
    assert simulate(replay, Profile(ROWS)).summary().verdict == "met"
    assert (result.hourly.gpus[:3], result.hourly.gpus[12:16]) == ([1, 1, 1], [3, 4, 4, 3])
    assert result.hourly.saving == pytest.approx(1 - sum(result.hourly.gpus) / 96)
    assert not any("trace" in warning for warning in result.warnings)


def test_a_day_of_heavy_traffic_gets_a_plan(tmp_path):
    result, _ = planned(workload(arrivals=export(tmp_path, m=np.full(1440, 4800))))
    assert (result.gpu_count, result.fits, result.hourly.saving) == (10, True, 0)


def test_workloads_keep_their_times_and_each_model_replays_its_own_peak(tmp_path):
    day = export(tmp_path, east=wave(10, 900, 6), west=wave(10, 800, 18), n=wave(10, 400, 12))
    result, replay = planned(
        *(workload(name=name, arrivals=day) for name in ("east", "west")), workload(model="n", arrivals=day)
    )
    assert (result.models["m"].rate, result.models["n"].rate) == pytest.approx((910, 400))
    assert [mean_rate(w) for w in replay.workloads] == pytest.approx([900, 10, 400])
    assert result.gpu_count == 3


def test_a_later_step_has_the_traffic_of_its_chains_series_and_not_of_its_namesake(tmp_path):
    day = export(tmp_path, m=np.full(1440, 50), n=np.full(1440, 5))
    steps = build_scenario({"workloads": [workload(arrivals=day), workload(model="n", after="m")]}).workloads
    assert mean_rate(on_its_own(steps, steps[1])) == pytest.approx(50)


def test_a_smaller_peak_with_a_tighter_slo_can_decide_the_size(tmp_path):
    hours = np.arange(1440) // 60
    day = export(tmp_path, bulk=900 * (hours == 3), chat=700 * (hours == 15))
    tight = workload(name="chat", slo={"p99": "35ms"})
    result, replay = planned(workload(name="bulk", arrivals=day), tight | {"arrivals": day})
    assert result.gpu_count == planned(tight | {"rate": 700})[0].gpu_count > 2
    assert result.models["m"].stretch.start_s == 15 * 3600
    assert [w.name for w in replay.workloads] == ["chat"]
    assert {name: p.verdict for name, p in result.predicted.items()} == {"bulk": "met", "chat": "met"}


@pytest.mark.slow
def test_a_log_raised_to_a_launchs_rate_keeps_its_peak(tmp_path):
    arrivals = log(tmp_path, (0, 3600, 4), (1800, 1920, 20))
    result, replay = planned(workload(rate=466.7, arrivals=arrivals))
    # The peak is 24/s of a mean of 4.67/s, so 2,400/s. Steady, that needs 5 GPUs.
    assert result.gpu_count in (5, 6)
    assert 1800 <= result.models["m"].stretch.start_s <= 1860
    assert mean_rate(replay.workloads[0]) == pytest.approx(2400, rel=0.1)
    assert simulate(replay, Profile(ROWS)).summary().verdict == "met"


def test_a_model_with_hardly_any_traffic_still_gets_a_slice(tmp_path):
    (tmp_path / "rare.csv").write_text("hour,count\n0,2\n1,0\n2,1\n")
    result, replay = planned(workload(arrivals={"trace": str(tmp_path / "rare.csv")}))
    assert (result.gpu_count, result.models["m"].slices, len(replay.workloads)) == (1, 1, 1)


def test_a_spike_in_a_calm_minute_is_a_stretch_too(tmp_path):
    scenario = build_scenario(
        {"workloads": [workload(arrivals=log(tmp_path, (0, 900, 10), (100, 200, 40), (700, 703, 200)))]}
    )
    busiest, spike = (stretch.start_s for stretch in busiest_stretches(scenario, scenario.workloads))
    assert 100 <= busiest <= 140
    assert 645 < spike < 700


def test_other_shapes_are_taken_at_the_same_time_as_the_trace(tmp_path):
    day = export(tmp_path, m=wave(10, 300, 12))
    others = [
        workload(name="daily", rate=100, arrivals={"daily": {"trough": 0}}),
        workload(name="flat", rate=5),
    ]
    scenario = build_scenario({"workloads": [workload(arrivals=day), *others]})
    (stretch,) = busiest_stretches(scenario, scenario.workloads)
    assert [mean_rate(w) for w in stretch.workloads] == pytest.approx([300, 200, 5], rel=0.01)


def test_peaks_add_up_by_their_dates_and_the_plan_replays_them_together(tmp_path):
    early = workload(name="a", arrivals=export(tmp_path, a=wave(10, 900, 14)))
    for hour, rates in ((8, [900, 800]), (14, [900, 10])):
        late = export(tmp_path, f"b{hour}.csv", "2025-06-13T06:00", b=wave(10, 800, hour))
        result, replay = planned(early, workload(name="b", arrivals=late))
        assert result.models["m"].rate == pytest.approx(sum(rates))
        assert result.models["m"].stretch.date == "2025-06-13 14:00:00"
        assert [mean_rate(w, 60) for w in replay.workloads] == pytest.approx(rates)


def test_hours_that_a_trace_does_not_cover_have_none_of_its_traffic(tmp_path):
    day = workload(arrivals=export(tmp_path, m=np.full(1440, 100)))
    (tmp_path / "noon.csv").write_text("Time,n\n2025-06-13 12:00,1400 req/s\n2025-06-13 13:00,1400 req/s\n")
    result, _ = planned(day, workload(model="n", arrivals={"trace": str(tmp_path / "noon.csv")}))
    assert result.hourly.gpus == [1] * 12 + [result.gpu_count] * 2 + [1] * 10
    assert result.gpu_count > 2


def test_a_trace_that_repeats_meets_a_longer_one_in_every_cycle(tmp_path):
    (tmp_path / "hours.csv").write_text("hour,rps\n0,10\n1,10\n2,300\n")
    rows = "".join(f"{at},{600 * (at == 5)}\n" for at in range(10))
    (tmp_path / "cycle.csv").write_text(f"minute,rps\n{rows}")
    cycle = workload(name="cycle", rate=60, arrivals={"trace": str(tmp_path / "cycle.csv")})
    result, _ = planned(workload(arrivals={"trace": str(tmp_path / "hours.csv")}), cycle)
    assert result.models["m"].rate == pytest.approx(900)


@pytest.mark.slow
def test_the_command_says_what_it_read_and_what_sets_the_size(tmp_path):
    write_profile(tmp_path / "profile.csv", ROWS)
    file = write_scenario(tmp_path, workload(arrivals=export(tmp_path, m=wave(100, 900, 14))))
    result = migload(
        "plan", file, "--profile", tmp_path / "profile.csv", "--rate-scale", 2, "--out", tmp_path / "plan"
    )
    assert "a rate every 60 s in 'm', for 24 h, at 2 times the volume" in result.stderr
    assert " ".join(result.stdout.split()).startswith(
        "4 GPUs of type a100-80gb. 'm' sets that number: 1,800/s in the 60 s from 2025-06-13 14:00:00"
    )
    assert json.loads((tmp_path / "plan" / "plan.json").read_text())["traffic"]["m"][
        "peak_rps"
    ] == pytest.approx(1800)
    page = (tmp_path / "plan" / "report.html").read_text()
    assert all(part in page for part in ("The trace of m", "GPUs that each hour needs", "20% more traffic"))


def test_the_scenario_of_a_daily_wave_plays_the_peak_that_sized_it():
    workload = {"model": "m", "rate": 100, "arrivals": {"daily": {"trough": 0.1}}, "slo": {"p99": "100ms"}}
    scenario = build_scenario({"workloads": [workload]})
    result = plan(scenario, Profile([row()]), latency_share=0.5)
    played = build_scenario(planned_content(scenario, result))
    assert mean_rate(played.workloads[0], 60) == pytest.approx(100)
