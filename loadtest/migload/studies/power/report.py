"""The result of `power tune`, in the terminal and as a page."""

from pathlib import Path

from migload.common.wording import ABSENT, money, number, plural
from migload.report.blocks import Cell, Code, Facts, Grid, Notices, Tone, Toned
from migload.report.charts import LIMIT_COLOUR, Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks
from migload.studies.kinds import StudyKind
from migload.studies.power.document import GpuSetting, Outcome, PowerStudy, RelativeChange, SettingResult

_MOST_DETAILED_JOBS = 12


def write_power_report(study: PowerStudy, folder: Path) -> None:
    page = Page("Power tuning", answer(study), _tone(study), _badges(study))
    page.section("", Notices(_notices(study)))
    page.section("Traces", *trace_blocks(study.traffic))
    if len(study.jobs) > 1:
        page.section("Each job's best setting", _jobs_grid(study), _jobs_chart(study))
    for job in study.jobs if len(study.jobs) <= _MOST_DETAILED_JOBS else ():
        prefix = f"{job.job}: " if len(study.jobs) > 1 else ""
        page.section(prefix.rstrip(": "), _facts(job, study))
        page.section(
            f"{prefix}Trade-off", _trade_off_chart(job, study), *_setting_charts(job), _points_grid(job)
        )
        page.section(f"{prefix}Against the default", _changes_grid(job), _basis(job))
        page.section(f"{prefix}What tracks power", _metrics_grid(job))
        page.section(f"{prefix}To apply it", Code(commands) if (commands := _commands(job)) else None)
    page.write(folder / "report.html", folder / "summary.md")


def print_power_study(study: PowerStudy, folder: Path) -> None:
    if len(study.jobs) > 1:
        grid = _jobs_grid(study)
        print_grids(Grid(grid.header[:4], [row[:4] for row in grid.rows]))
    elif study.jobs:
        (job,) = study.jobs
        print_grids(_points_grid(job), _changes_grid(job), _metrics_grid(job))
    say()
    say(answer(study), _tone(study), bold=True)
    if len(study.jobs) == 1 and (year := study.jobs[0].year) and year.saved_kwh > 0:
        say(
            f"In a year of this work, that is {number(year.saved_kwh, 'kWh')} of {number(year.default_kwh)}, "
            f"or {money(year.saved_cost)} of electricity at ${study.price_per_kwh:g} a kWh."
        )
    say_warnings(_notices(study))
    say(f"Origin: {', '.join(_badges(study))}")
    say_path("Report", folder / "report.html")


def answer(study: PowerStudy) -> str:
    if not study.complete:
        return f"The sweep {'was interrupted' if study.interrupted else 'failed'}, so it has no answer."
    bound = f"within a slowdown of {study.max_slowdown * 100:g}%"
    if len(study.jobs) > 1:
        savings = [-job.j_per_unit.change for job in study.jobs if job.j_per_unit]
        span = (
            f", and save {abs(min(savings)):.0%} to {abs(max(savings)):.0%} of the energy" if savings else ""
        )
        return f"{plural(len(savings), 'job')} of {len(study.jobs)} have a best setting {bound}{span}."
    (job,) = study.jobs
    keeps = "meets every SLO" if job.unit == "good request" else f"stays {bound}"
    if job.best is None:
        return f"No setting {keeps}, so there is none to choose. Lower the load, or take a larger layout."
    if job.best == job.default:
        return f"Keep the default, {job.default}: no setting that {keeps} takes less energy."
    energy = job.j_per_unit
    if energy is None or energy.change >= 0:
        return f"{_name(job.best, job)} takes the least energy of the settings at which it {keeps}."
    low, high = energy.interval or (None, None)
    doubt = f" (95% range {-high:.1%} to {-low:.1%})" if low is not None and high is not None else ""
    return f"{_name(job.best, job)} {keeps} with {-energy.change:.1%} less energy per {job.unit}{doubt}."


def _tone(study: PowerStudy) -> Tone:
    return "warn" if not study.complete else "good" if all(job.best for job in study.jobs) else "bad"


def _badges(study: PowerStudy) -> list[str]:
    return [
        "made-up figures" if study.made_up else str(study.origin),
        *([] if study.complete else ["partial"]),
    ]


def _notices(study: PowerStudy) -> list[str]:
    notices = [*filter(None, [study.stopped_by]), *study.warnings]
    if len(study.jobs) > _MOST_DETAILED_JOBS:
        notices.append("There are too many jobs to draw each one's curve. Choose some with --job.")
    for job in study.jobs if study.complete else ():
        name = f"{job.job}: " if len(study.jobs) > 1 else ""
        if job.best and not job.confirmed and study.origin.kind == "measured":
            notices.append(f"{name}The sweep ended before fresh runs confirmed this choice. Run it again.")
        if len(job.points) == 1:
            notices.append(f"{name}There is only one setting, so nothing was compared. Check the job's rows.")
        if job.best and not job.conclusive:
            notices.append(f"{name}Some runs were too short to be sure of the SLOs. Lengthen them with -t.")
        if job.j_per_unit and job.j_per_unit.interval and job.j_per_unit.interval[1] >= 0:
            notices.append(f"{name}The saving is within the noise between runs. Raise -t or --repeats.")
        if any(point.setting == job.default and point.rejected for point in job.points) and job.best:
            notices.append(f"{name}The default setting itself did not pass, so there is little headroom.")
    return notices


def _name(setting: GpuSetting, job: Outcome) -> str:
    if setting.clock_mhz and setting.power_limit_w == job.default.power_limit_w:
        return f"{setting.clock_mhz} MHz"
    return str(setting)


def _signed(share: float | None) -> str:
    return ABSENT if share is None else f"{share + 0:+.1%}"


def _standing(point: SettingResult, job: Outcome) -> Cell:
    if point.rejected:
        return Toned(point.rejected, "bad")
    return Toned("best", "good") if point.setting == job.best else ""


def _points_grid(job: Outcome) -> Grid:
    workloads = list(dict.fromkeys(name for point in job.points for name in point.latency_ms))
    return Grid.of(
        {
            "Setting": _name(point.setting, job) + (" (default)" if point.setting == job.default else ""),
            "Runs": str(point.runs),
            "W": number(point.mean_w),
            f"J per\n{job.unit}": number(point.j_per_unit),
            "Energy": _signed(None if point.saving is None else -point.saving),
            "Time": _signed(point.slowdown),
            **{f"{name}\nms": number(point.latency_ms.get(name)) for name in workloads},
            "": _standing(point, job),
        }
        for point in job.points
    ).without_empty_columns()


def _changes_grid(job: Outcome) -> Grid:
    def row(label: str, found: RelativeChange) -> list[str]:
        interval = " to ".join(map(_signed, found.interval)) if found.interval else ABSENT
        return [label, number(found.default), number(found.chosen), _signed(found.change), interval]

    figures = {f"J per {job.unit}": job.j_per_unit, f"s per {job.unit}": job.s_per_unit}
    figures |= {f"{name} latency, ms": found for name, found in job.latency_ms.items()}
    rows = [row(label, found) for label, found in figures.items() if found and job.best != job.default]
    title = "In fresh runs" if job.confirmed else "In the sweep"
    return Grid([title, "Default", "Best", "Change", "95% range"], rows).without_empty_columns()


def _basis(job: Outcome) -> str | None:
    if job.best in (None, job.default):
        return None
    latency = " Latency is at the highest percentile of each SLO." if job.latency_ms else ""
    if job.confirmed:
        return f"These runs came after the choice, so the luck that made it does not flatter them.{latency}"
    return f"No fresh run confirmed this choice, so luck may flatter it.{latency}"


def _metrics_grid(job: Outcome) -> Grid:
    return Grid(
        ["GPU metric", "Correlation\nwith watts"], [[n, f"{r:+.2f}"] for n, r in job.tracks_power.items()]
    )


def _facts(job: Outcome, study: PowerStudy) -> Facts:
    if not (study.complete and job.best and job.j_per_unit and job.year):
        return Facts([])
    return Facts(
        [
            ("Best setting", _name(job.best, job)),
            (f"Energy per {job.unit}", _signed(job.j_per_unit.change)),
            ("kWh a year", f"{number(job.year.chosen_kwh)} of {number(job.year.default_kwh)}"),
            (f"Electricity saved a year, at ${study.price_per_kwh:g} a kWh", money(job.year.saved_cost)),
        ]
    )


def _trade_off_chart(job: Outcome, study: PowerStudy) -> Chart:
    serving = job.unit == "good request"
    base = next(point.latency_ms for point in job.points if point.setting == job.default)

    def cost(point: SettingResult) -> float | None:
        if not serving:
            return None if point.slowdown is None else 100 * point.slowdown
        return max((ms / base[name] for name, ms in point.latency_ms.items() if base.get(name)), default=None)

    x = "Worst latency over the default's" if serving else "Slowdown, %"
    chart = Chart("Energy against speed", x, f"J per {job.unit}", log_x=serving, wide=True)
    chart.layout["yaxis"]["rangemode"] = "normal"
    groups = {
        "Allowed": (colour(0), [p for p in job.points if not p.rejected and p.setting != job.best]),
        "Rejected": (LIMIT_COLOUR, [p for p in job.points if p.rejected]),
        "Best": (colour(2), [p for p in job.points if p.setting == job.best]),
    }
    for name, (ink, points) in groups.items():
        labels = [_name(point.setting, job) for point in points]
        joules = [point.j_per_unit for point in points]
        if points:
            chart.points(name, map(cost, points), joules, colour=ink, text=labels, mode="markers+text")
    return chart if serving else chart.limit("Bound", x=100 * study.max_slowdown)


def _setting_charts(job: Outcome) -> list[Chart]:
    by_limit = [(p.setting.power_limit_w, p) for p in job.points if not p.setting.clock_mhz]
    by_clock = [(p.setting.clock_mhz, p) for p in job.points if p.setting.clock_mhz]
    charts = []
    for title, x, points in (("power limit", "W", by_limit), ("locked clock", "MHz", by_clock)):
        if len(points) > 1:
            chart = Chart(f"Energy by {title}", x, f"J per {job.unit}")
            values, joules = [value for value, _ in points], [point.j_per_unit for _, point in points]
            charts.append(chart.line("Energy", values, joules, colour=colour(0), mode="lines+markers"))
    return charts


def _jobs_grid(study: PowerStudy) -> Grid:
    return Grid.of(
        {
            "Job": job.job,
            "Best": _name(job.best, job) if job.best else "none",
            "Energy": _signed(job.j_per_unit.change if job.j_per_unit else None),
            "Time": _signed(job.s_per_unit.change if job.s_per_unit else None),
            "kWh saved\na year": number(year.saved_kwh if year else None),
            f"Saved a year,\nat ${study.price_per_kwh:g} a kWh": money(year.saved_cost if year else None),
        }
        for job in study.jobs
        for year in [job.year]
    ).without_empty_columns()


def _jobs_chart(study: PowerStudy) -> Chart | None:
    timed = [
        (job.job, job.s_per_unit, job.j_per_unit) for job in study.jobs if job.s_per_unit and job.j_per_unit
    ]
    if not timed:
        return None
    slowdowns, savings = [100 * t.change for _, t, _ in timed], [-100 * j.change for _, _, j in timed]
    chart = Chart("What each job's best setting trades", "Slowdown, %", "Energy saved, %", wide=True)
    return chart.points("Job", slowdowns, savings, colour=colour(0), text=[name for name, _, _ in timed])


def _commands(job: Outcome) -> str:
    if job.best is None or job.best == job.default:
        return ""
    lines = []
    if job.best.power_limit_w != job.default.power_limit_w:
        lines.append(f"sudo nvidia-smi -i GPU -pl {job.best.power_limit_w or 0:g}")
    if mhz := job.best.clock_mhz:
        lines.append(f"sudo nvidia-smi -i GPU -lgc {mhz},{mhz}")
    return "\n".join(["sudo nvidia-smi -i GPU -pm 1", *lines])


KIND = StudyKind("power", PowerStudy, write_power_report, print_power_study)
