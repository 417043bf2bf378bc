"""The charts of a power sweep. A rejected setting is a red cross in each, and lies on no line."""

from collections.abc import Callable, Sequence

from migload.report.charts import LIMIT_COLOUR, Chart, colour
from migload.scenario.files import stored_scenario
from migload.scenario.slo import figure_name
from migload.studies.power.answer import setting_name
from migload.studies.power.document import Outcome, PowerStudy, SettingResult

Place = Callable[[SettingResult], float | None]


def trade_off_chart(job: Outcome, study: PowerStudy) -> Chart:
    title, place, limit = _speed(job, study)
    chart = Chart("Energy against speed", title, f"J per {job.unit}", log_x=not limit, wide=True)
    chart.layout["yaxis"]["rangemode"] = "normal"
    _mark(chart, job, job.points, place)
    return chart.limit("Bound", x=limit[0]) if limit else chart


def _speed(job: Outcome, study: PowerStudy) -> tuple[str, Place, list[float]]:
    """The axis of what a setting costs: its title, each setting's place, and any limit on it."""
    if job.unit != "good request":
        return "Slowdown, %", lambda p: p.slowdown and 100 * p.slowdown, [100 * study.max_slowdown]
    limits_ms = {
        f"{workload.name} {figure_name(bound.metric, bound.percentile)}": 1000 * bound.limit_s
        for workload in (stored_scenario(study.scenario).workloads if study.scenario else ())
        for bound in workload.bounds
    }
    used = [(ms / limits_ms[n], n) for p in job.points for n, ms in p.bound_ms.items() if n in limits_ms]
    if used:
        name = max(used)[1]
        return f"{name}, the tightest bound (ms)", lambda p: p.bound_ms.get(name), [limits_ms[name]]
    base = next(point.latency_ms for point in job.points if point.setting == job.default)

    def over_default(point: SettingResult) -> float | None:
        return max((ms / base[name] for name, ms in point.latency_ms.items() if base.get(name)), default=None)

    return "Worst latency over the default's", over_default, []


def setting_charts(job: Outcome) -> list[Chart]:
    by_limit = [point for point in job.points if not point.setting.clock_mhz]
    by_clock = [point for point in job.points if point.setting.clock_mhz]
    kinds: list[tuple[str, str, list[SettingResult], Place]] = [
        ("power limit", "W", by_limit, lambda point: point.setting.power_limit_w),
        ("locked clock", "MHz", by_clock, lambda point: point.setting.clock_mhz),
    ]
    charts = []
    for title, x, points, place in kinds:
        if sum(point.j_per_unit is not None for point in points) > 1:
            chart = Chart(f"Energy by {title}", x, f"J per {job.unit}")
            if (allowed := [point for point in points if not point.rejected])[1:]:
                joules = [point.j_per_unit for point in allowed]
                chart.line(
                    "", map(place, allowed), joules, colour=colour(0), showlegend=False, hoverinfo="skip"
                )
            _mark(chart, job, points, place, named=False)
            charts.append(chart)
    return charts


def _mark(
    chart: Chart, job: Outcome, points: Sequence[SettingResult], x: Place, *, named: bool = True
) -> None:
    """A setting that did no good work has no energy for each unit of it, and is left out."""
    points = [point for point in points if point.j_per_unit is not None and x(point) is not None]
    groups = {
        "Allowed": (
            colour(0),
            "circle",
            [p for p in points if not p.rejected and p.setting not in job.winners],
        ),
        "Rejected": (LIMIT_COLOUR, "x", [p for p in points if p.rejected]),
        "Tied" if job.tied else "Best": (
            colour(2),
            "circle",
            [p for p in points if p.setting in job.winners],
        ),
    }
    chart.layout["showlegend"] = True
    for name, (ink, symbol, own) in groups.items():
        if own:
            chart.points(
                name,
                map(x, own),
                [point.j_per_unit for point in own],
                colour=ink,
                marker={"symbol": symbol},
                text=[setting_name(point.setting, job) for point in own],
                mode="markers+text" if named else "markers",
            )


def jobs_chart(study: PowerStudy) -> Chart | None:
    timed = [
        (job.job, job.s_per_unit, job.j_per_unit) for job in study.jobs if job.s_per_unit and job.j_per_unit
    ]
    if not timed:
        return None
    slowdowns, savings = [100 * t.change for _, t, _ in timed], [-100 * j.change for _, _, j in timed]
    chart = Chart("What each job's best setting trades", "Slowdown, %", "Energy saved, %", wide=True)
    return chart.points("Job", slowdowns, savings, colour=colour(0), text=[name for name, _, _ in timed])
