"""The choice of a setting, and the course of a sweep, with no clock and no GPU."""

import codecs
import csv
import itertools
import json
import random
from collections import Counter

import pytest

from migload.common.errors import BadInput
from migload.gpu.limits import PowerRange
from migload.studies.power.answer import power_answer, power_warnings
from migload.studies.power.charts import setting_charts
from migload.studies.power.choice import choose_settings
from migload.studies.power.document import GpuSetting, PowerTrial
from migload.studies.power.study import Goal, recorded_tuning
from migload.studies.power.sweep import sweep, usual_settings
from migload.studies.power.table import read_sweep, write_sweep
from support.browser import browse, drawn_charts, fits_a_phone
from support.commands import ROOT, migload

EXAMPLE = ROOT / "examples" / "made-up-sweep.csv"
DEFAULT, *OTHERS = (GpuSetting(power_limit_w=watts) for watts in (400, 300, 200, 100))


def run_sweep(joules, verdict=lambda visit: "met", rounds=2):
    def measure(visit):
        figures = {"duration_s": 10, "energy_j": 1000 * joules(visit), "units": 1000}
        return PowerTrial("m", "good request", **vars(visit), **figures, verdict=verdict(visit))

    trials = list(sweep(measure, DEFAULT, OTHERS, rounds, 0))
    return trials, choose_settings(trials, 0, 0.2)[0]


def interior(visit):
    return {400: 4.0, 300: 3.5, 200: 3.0, 100: 3.8}[visit.setting.power_limit_w]


def test_an_interior_optimum_is_found_confirmed_and_priced():
    trials, outcome = run_sweep(interior)
    assert (outcome.best.power_limit_w, outcome.confirmed, outcome.j_per_unit.change) == (200, True, -0.25)
    assert [t.setting.power_limit_w for t in trials if t.phase == "confirm"] == [200, 400, 400, 200]
    assert (outcome.year.default_kwh, outcome.year.saved_kwh) == (3504, 876)
    assert outcome.year.saved_cost == pytest.approx(175.2)


def test_a_steady_drift_in_heat_does_not_choose_the_winner():
    clock = iter(range(100))
    trials, outcome = run_sweep(lambda visit: 4 + 0.1 * next(clock) - 0.01 * (visit.setting == OTHERS[0]))
    assert outcome.best == OTHERS[0]
    assert [t.setting for t in trials[:4]] == [t.setting for t in trials[7:3:-1]]


def test_a_winner_that_misses_in_a_fresh_run_gives_way_to_the_next():
    _, outcome = run_sweep(
        interior, lambda v: "missed" if (v.phase, v.setting) == ("confirm", OTHERS[1]) else "met"
    )
    assert (outcome.best.power_limit_w, outcome.confirmed) == (300, True)
    assert outcome.points[2].rejected == "misses an SLO in a fresh run"


def test_a_saving_that_was_luck_leaves_the_default():
    _, outcome = run_sweep(lambda visit: 4 if visit.default or visit.phase == "confirm" else 3.9)
    assert outcome.best == DEFAULT


@pytest.mark.parametrize(("verdict", "status"), [("missed", 1), ("invalid", 3)])
def test_with_no_setting_that_passes_there_is_no_answer(tmp_path, verdict, status):
    trials, outcome = run_sweep(interior, lambda visit: verdict)
    assert outcome.best is None
    assert verdict == "invalid" or Counter(t.setting for t in trials)[OTHERS[0]] == 1
    write_sweep(tmp_path / "sweep.csv", trials)
    study = recorded_tuning(tmp_path, None, Goal(0, 0), tmp_path / "out").run()
    assert (study.exit_status(), "Lower the load" in power_answer(study)) == (status, verdict == "missed")


def test_a_rejected_setting_is_a_cross_beside_the_line_even_if_it_is_the_lowest():
    _, outcome = run_sweep(interior, lambda visit: "missed" if visit.setting == OTHERS[1] else "met")
    (chart,) = setting_charts(outcome)
    drawn = {trace["name"]: trace for trace in chart.traces}
    assert (drawn[""]["x"], drawn["Best"]["x"], drawn["Rejected"]["x"]) == ([400, 300, 100], [300], [200])
    assert drawn["Rejected"]["marker"]["symbol"] == "x"


def test_a_saving_within_the_noise_is_a_tie_with_no_price_and_advice_that_a_recording_can_take(tmp_path):
    wobble = itertools.cycle([0, 0.1, 0.05])
    trials, outcome = run_sweep(lambda visit: 4 - 0.04 * (not visit.default) + next(wobble))
    assert outcome.best != DEFAULT and outcome.j_per_unit.interval[1] > 0 > outcome.j_per_unit.change
    write_sweep(tmp_path / "sweep.csv", trials)
    study = recorded_tuning(tmp_path, None, Goal(0, 0.2), tmp_path / "out").run()
    page = (tmp_path / "out" / "summary.md").read_text()
    assert "ties with the default, 400 W" in power_answer(study) and page.count("| tie |") == 2
    assert "$" not in page and "nvidia-smi" not in page
    assert power_warnings(study)[-1].endswith("Record a sweep with more runs.")


def test_the_savings_interval_covers_the_truth_95_times_in_100():
    noise, covered = random.Random(1), 0
    for _ in range(300):
        luck = [noise.lognormvariate(0, 0.1) for _ in range(12)]
        _, outcome = run_sweep(
            lambda v, luck=luck: interior(v) * luck[v.round] * noise.lognormvariate(0, 0.02)
        )
        low, high = outcome.j_per_unit.interval
        covered += low <= -0.25 <= high
        assert high - low < 0.2
    assert 275 <= covered <= 295


def test_the_usual_settings_lie_within_what_the_gpu_allows():
    settings = usual_settings(PowerRange(700, (200, 700), tuple(range(345, 1981, 15))))
    assert [s.limit_w for s in settings if s.limit_w] == [700, 575, 450, 375, 300, 250, 200]
    assert [s.clock_mhz for s in settings if s.clock_mhz] == [1785, 1590, 1380, 1095, 795]
    assert usual_settings(PowerRange(None, None, ())) == []


@pytest.mark.parametrize("bound", [0, 0.01, 0.05, 0.1, 0.25, 1])
def test_zeus_table_gives_the_brute_force_optimum_of_every_job(shared_data, bound):
    path = shared_data / "zeus" / "summary_power_a40.csv"
    jobs = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        name = f"{row['dataset']} {row['network']} {row['optimizer']} batch {row['batch_size']}"
        jobs.setdefault(name, []).append(
            [float(row[k]) for k in ("power_limit", "time_per_epoch", "average_power")]
        )
    expected = {
        name: min((s * w, limit) for limit, s, w in rows if s <= max(rows)[1] * (1 + bound))[1]
        for name, rows in jobs.items()
    }
    found = choose_settings(read_sweep(path), bound, 0)
    assert {outcome.job: outcome.best.power_limit_w for outcome in found} == expected
    assert len(expected) == 53


def test_a_sweep_reads_back_as_it_was_written_also_from_a_spreadsheet(tmp_path):
    trials = read_sweep(EXAMPLE)
    write_sweep(tmp_path / "sweep.csv", trials)
    assert read_sweep(tmp_path) == trials
    header, _, rows = EXAMPLE.read_text().partition("\n")
    german = (
        header.replace(",", ";") + "\n" + rows.replace(",", ";").replace(".", ",").replace("true", "TRUE")
    )
    (tmp_path / "sweep.csv").write_bytes(codecs.BOM_UTF8 + german.replace("\n", "\r\n").encode())
    assert read_sweep(tmp_path) == trials
    typed = EXAMPLE.read_text().replace("latency_ms.", "Latency Ms.").replace(",400,", ",400 W,")
    (tmp_path / "sweep.csv").write_bytes(typed.replace("good request", "good\xa0request").encode())
    assert read_sweep(tmp_path) == trials


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n1,", "\n2,", "Upgrade migload"),
        (",,true,", ",,false,", "needs one default"),
        (",60,", ",0,", "line 2: '0' in column 'duration_s' must be above 0"),
        ("missed", "bad", "line 6: 'bad'"),
        ("energy_j", "joy", "not a power sweep"),
    ],
)
def test_a_wrong_sweep_is_refused_with_its_place(tmp_path, old, new, message):
    (tmp_path / "sweep.csv").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(BadInput, match=message):
        read_sweep(tmp_path)


@pytest.mark.slow
def test_the_example_needs_no_gpu_and_its_report_draws(tmp_path):
    (tmp_path / "s.csv").write_text(EXAMPLE.read_text().replace("resnet50", "<b>[red]x"))
    done = migload("power", "tune", tmp_path / "s.csv", "--out", tmp_path / "out", "--json")
    study = json.loads(done.stdout)
    assert (done.returncode, study["made_up"], study["jobs"][0]["best"]["clock_mhz"]) == (0, True, 990)
    assert study["jobs"][0]["tracks_power"]["temperature_c"] > 0.9
    with browse(tmp_path / "out" / "report.html") as page:
        assert len(drawn_charts(page)) == 3
        assert page.locator(".textpoint text:visible").count() > 3
        assert "Electricity saved a year, at $" in page.inner_text("body")
        assert "<b>[red]x latency" in page.inner_text("body")
        assert fits_a_phone(page)
