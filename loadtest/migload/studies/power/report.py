"""The result of `power tune`, in the terminal and as a page."""

from collections.abc import Sequence
from pathlib import Path

from migload.common.wording import ABSENT, money, number, plural
from migload.report.blocks import Cell, Code, Facts, Grid, Linked, Links, Notices, Tone, Toned, verdict_cell
from migload.report.conditions import servers_sentence
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks
from migload.scenario.files import stored_scenario
from migload.studies.kinds import StudyKind
from migload.studies.power.answer import (
    MOST_DETAILED_JOBS,
    objection,
    power_answer,
    power_warnings,
    setting_name,
)
from migload.studies.power.charts import jobs_chart, setting_charts, trade_off_chart
from migload.studies.power.choice import counted_runs
from migload.studies.power.document import Outcome, PowerStudy, PowerTrial, RelativeChange, SettingResult


def write_power_report(study: PowerStudy, folder: Path) -> None:
    page = Page("Power tuning", power_answer(study), _tone(study), _badges(study))
    if len(study.jobs) == 1:
        page.section("", Notices(power_warnings(study)), *_result(study.jobs[0], study))
    else:
        page.section("", Notices(power_warnings(study)))
        page.section("Each job's best setting", _jobs_grid(study), jobs_chart(study))
    page.section("Traces", *trace_blocks(study.traffic))
    for job in study.jobs if len(study.jobs) <= MOST_DETAILED_JOBS else ():
        prefix, runs = f"{job.job}: " if len(study.jobs) > 1 else "", _runs_of(job, study)
        if prefix:
            page.section(job.job, *_result(job, study))
        page.section(f"{prefix}Trade-off", trade_off_chart(job, study), *setting_charts(job))
        page.section(f"{prefix}Against the default", _changes_grid(job, runs), _basis(job))
        page.section(f"{prefix}To apply it", *_commands(job, study))
        page.section(f"{prefix}Runs", _runs_grid(job, runs) if len(runs) > len(job.points) else None)
        page.section(f"{prefix}What tracks power", _metrics_grid(job))
    _add_conditions(page, study)
    page.write(folder / "report.html", folder / "summary.md")


def _add_conditions(page: Page, study: PowerStudy) -> None:
    layouts = [study.layout] if study.layout else ()
    if not (study.settings.get("--train") or any(job.unit != "good request" for job in study.jobs)):
        made = "Each setting ran this load, and the runs of a round had the same arrivals."
        page.conditions(study.command, study.scenario, made, layouts=layouts)
        return
    # Training sends none of the scenario's requests.
    jobs = study.jobs[0].job if len(study.jobs) == 1 else "each job"
    rule = f"The training of {jobs} may be {study.max_slowdown * 100:g}% slower than at the default setting."
    page.section(
        "Load", rule, servers_sentence(stored_scenario(study.scenario), layouts) if layouts else None
    )
    page.how_to_repeat(study.command, study.scenario)


def print_power_study(study: PowerStudy, folder: Path) -> None:
    if len(study.jobs) > 1:
        grid = _jobs_grid(study)
        print_grids(Grid(grid.header[:4], [row[:4] for row in grid.rows]))
    elif study.jobs:
        (job,) = study.jobs
        print_grids(_points_grid(job, ()), _changes_grid(job, ()), _metrics_grid(job))
    say()
    say(power_answer(study), _tone(study), bold=True)
    if len(study.jobs) == 1 and (year := job.year) and year.saved_kwh > 0 and not job.tied:
        say(
            f"In a year of this work, that is {number(year.saved_kwh, 'kWh')} of {number(year.default_kwh)}, "
            f"or {money(year.saved_cost)} of electricity at ${study.price_per_kwh:g} a kWh."
        )
    say_warnings(power_warnings(study))
    say(f"Origin: {', '.join(_badges(study))}")
    say_path("Report", folder / "report.html")


def _tone(study: PowerStudy) -> Tone:
    return "warn" if not study.complete else "good" if all(job.best for job in study.jobs) else "bad"


def _badges(study: PowerStudy) -> list[str]:
    return [
        "made-up figures" if study.made_up else str(study.origin),
        *([] if study.complete else ["partial"]),
    ]


def _signed(share: float | None) -> str:
    return ABSENT if share is None else f"{share + 0:+.1%}"


def _runs_of(job: Outcome, study: PowerStudy) -> list[PowerTrial]:
    return [trial for trial in study.trials if trial.job == job.job]


def _result(job: Outcome, study: PowerStudy) -> tuple[Facts, Grid, str]:
    notes = {
        "Latency is at the highest percentile of each SLO.": any(
            p.latency_ms and not p.bound_ms for p in job.points
        ),
        "A change is against the default's runs of the same rounds.": len({p.runs for p in job.points}) > 1,
    }
    note = " ".join(text for text, applies in notes.items() if applies)
    return _facts(job, study), _points_grid(job, _runs_of(job, study)), note


def _standing(point: SettingResult, job: Outcome) -> Cell:
    if point.rejected:
        return Toned(objection(point), "bad")
    return Toned("tie" if job.tied else "best", "good") if point.setting in job.winners else ""


def _times(figures: SettingResult | PowerTrial, job: Outcome) -> dict[str, Cell]:
    """A recorded sweep may have only one latency for each workload."""
    names = dict.fromkeys(name for point in job.points for name in point.bound_ms or point.latency_ms)
    return {f"{name}\nms": number((figures.latency_ms | figures.bound_ms).get(name)) for name in names}


def _link(text: str, run: PowerTrial) -> Cell:
    return Linked(text, f"{run.folder}/report.html") if run.folder else text


def _source(own: Sequence[PowerTrial], runs: Sequence[PowerTrial], count: int) -> Cell:
    """The `count` runs behind a figure, by their numbers among `runs` where they have reports."""
    numbered = [(at, run) for at, run in enumerate(runs, 1) if run in own and run.folder]
    links = [Linked(str(at), f"{run.folder}/report.html") for at, run in numbered]
    if len(links) == 1 == count:
        return Linked(f"run {links[0].text}", links[0].path)
    return Links("mean of runs", links) if links else "mean of " * (count > 1) + plural(count, "run")


def _points_grid(job: Outcome, runs: Sequence[PowerTrial]) -> Grid:
    rows = (
        {
            "Setting": setting_name(point.setting, job) + " (default)" * (point.setting == job.default),
            "In the sweep": _source(counted_runs(runs, point.setting), runs, point.runs),
            "W": number(point.mean_w),
            f"J per\n{job.unit}": number(point.j_per_unit),
            "Energy": _signed(None if point.saving is None else -point.saving),
            "Time": _signed(point.slowdown),
            **_times(point, job),
            "Outcome": _standing(point, job),
        }
        for point in job.points
    )
    return Grid.of(rows).without_empty_columns().decided_by("Energy", "Outcome")


def _runs_grid(job: Outcome, runs: Sequence[PowerTrial]) -> Grid:
    rows = (
        {
            "Run": _link(str(at), run),
            "Setting": setting_name(run.setting, job),
            "Round": f"{run.round}{', fresh' * (run.phase == 'confirm')}",
            "W": number(run.energy_j / run.duration_s),
            f"J per\n{job.unit}": number(run.energy_j / run.units if run.units else None),
            **_times(run, job),
            "SLOs": "" if run.verdict == "none" else verdict_cell(run.verdict, run.conclusive),
        }
        for at, run in enumerate(runs, 1)
    )
    return Grid.of(rows).without_empty_columns().decided_by("Setting", f"J per\n{job.unit}", "SLOs")


def _changes_grid(job: Outcome, runs: Sequence[PowerTrial]) -> Grid:
    def row(label: str, found: RelativeChange) -> list[Cell]:
        interval = " to ".join(map(_signed, found.interval)) if found.interval else ABSENT
        return [label, number(found.default), number(found.chosen), _signed(found.change), interval]

    figures = {f"J per {job.unit}": job.j_per_unit, f"s per {job.unit}": job.s_per_unit}
    times = job.bound_ms or {f"{name} latency": found for name, found in job.latency_ms.items()}
    figures |= {f"{name}, ms": found for name, found in times.items()}
    rows = [row(label, found) for label, found in figures.items() if found and job.best != job.default]
    phase = "confirm" if job.confirmed else "sweep"
    valid = [run for run in runs if run.phase == phase and run.verdict != "invalid"]
    pairs = [(a, b) for a in valid if a.default for b in valid if (b.setting, b.round) == (job.best, a.round)]
    if rows and pairs:
        rows.append(["Runs", *(_source(own, runs, len(own)) for own in zip(*pairs, strict=True)), "", ""])
    title = "In fresh runs" if job.confirmed else "In the sweep"
    grid = Grid([title, "Default", setting_name(job.best or job.default, job), "Change", "95% range"], rows)
    return grid.without_empty_columns().decided_by("Change", "95% range")


def _basis(job: Outcome) -> str | None:
    if job.best in (None, job.default):
        return None
    if job.confirmed:
        return "These runs came after the choice, so the luck that made it does not flatter them."
    return "No fresh run confirmed this choice, so luck may flatter it."


def _metrics_grid(job: Outcome) -> Grid:
    return Grid(
        ["GPU metric", "Correlation\nwith watts"], [[n, f"{r:+.2f}"] for n, r in job.tracks_power.items()]
    )


def _facts(job: Outcome, study: PowerStudy) -> Facts:
    if job.tied or not (study.complete and job.best and job.j_per_unit and job.year):
        return Facts([])
    return Facts(
        [
            ("Best setting", setting_name(job.best, job)),
            (f"Energy per {job.unit}{', in fresh runs' * job.confirmed}", _signed(job.j_per_unit.change)),
            ("kWh saved a year", f"{number(job.year.saved_kwh)} of {number(job.year.default_kwh)}"),
            (f"Electricity saved a year, at ${study.price_per_kwh:g} a kWh", money(job.year.saved_cost)),
        ]
    )


def _jobs_grid(study: PowerStudy) -> Grid:
    return (
        Grid.of(
            {
                "Job": job.job,
                "Best": setting_name(job.best, job) + ", a tie" * job.tied if job.best else "none",
                "Energy": _signed(job.j_per_unit.change if job.j_per_unit else None),
                "Time": _signed(job.s_per_unit.change if job.s_per_unit else None),
                "kWh saved\na year": number(year.saved_kwh if year else None),
                f"Saved a year,\nat ${study.price_per_kwh:g} a kWh": money(year.saved_cost if year else None),
            }
            for job in study.jobs
            for year in [job.year]
        )
        .without_empty_columns()
        .decided_by("Best", "Energy")
    )


def _commands(job: Outcome, study: PowerStudy) -> list[Code | str]:
    if job.best is None or job.best == job.default or job.tied:
        return []
    flags = ["-pm 1"]
    if job.best.power_limit_w != job.default.power_limit_w:
        flags.append(f"-pl {job.best.power_limit_w or 0:g}")
    if mhz := job.best.clock_mhz:
        flags.append(f"-lgc {mhz},{mhz}")
    gpus = ",".join(study.settings.get("GPU", ()))
    commands = Code("\n".join(f"sudo nvidia-smi -i {gpus or 'GPU'} {flag}" for flag in flags))
    return [commands] if gpus else [commands, "In place of GPU, give its index or its UUID."]


KIND = StudyKind("power", PowerStudy, write_power_report, print_power_study)
