"""One run's results: in the terminal, and as report.html, summary.md, summary.csv and junit.xml."""

from collections.abc import Iterator

from migload.common.csv_output import write_named_rows
from migload.common.wording import count, number, percent, plural
from migload.load.outcomes import STATUS_NAMES
from migload.report import run_charts as charts
from migload.report import run_sentences as sentences
from migload.report import run_tables as tables
from migload.report.blocks import Cell, Facts, Grid, Notices, verdict_tone
from migload.report.gpus import gpu_bars
from migload.report.junit import OUTCOME_OF_VERDICT, Case, write_junit
from migload.report.page import Page
from migload.report.prediction import prediction_grid
from migload.report.repeat import how_to_repeat
from migload.report.terminal import print_grid, say, say_path, say_warnings
from migload.results.folder import Run
from migload.results.summary import Figures, Summary


def write_run_report(run: Run) -> None:
    run_page(run).write(run.folder / "report.html", run.folder / "summary.md")
    write_named_rows(run.folder / "summary.csv", list(_csv_rows(run.summary)))
    write_junit(run.folder / "junit.xml", "migload run", list(_cases(run.summary)), run.summary.duration_s)


def print_run(run: Run) -> None:
    summary = run.summary
    say()
    say(", ".join(sentences.badges(summary)), label="Run: ")
    grids = [
        tables.workloads(summary, wide=False),
        tables.streams(summary),
        tables.servers(summary, wide=False) if len(summary.endpoints) > 1 else None,
        tables.stages(summary),
        tables.errors(summary),
        tables.outages(summary),
        prediction_grid(run),
        tables.bounds(summary, wide=False),
    ]
    for grid in grids:
        if grid and grid.rows:
            say()
            print_grid(grid)
    say()
    say(sentences.power(summary), label="Power: ")
    say_warnings(summary.warnings)
    say()
    say(sentences.lead(summary), verdict_tone(summary.verdict), bold=True)
    for reason in summary.reasons:
        say(reason, label="- ")
    if doubt := sentences.doubt(summary):
        say(doubt, "warn")
    report = run.folder / "report.html"
    say_path(*(("Report", report) if report.exists() else ("Results", run.folder)))


def run_page(run: Run) -> Page:
    summary = run.summary
    page = Page(
        "Run report", sentences.lead(summary), verdict_tone(summary.verdict), sentences.badges(summary)
    )
    doubt = sentences.doubt(summary)
    page.section(
        "",
        Notices(summary.reasons, verdict_tone(summary.verdict)),
        Notices([*filter(None, [doubt]), *summary.warnings]),
        _facts(summary),
    )
    page.section("Workloads", tables.workloads(summary, wide=True), tables.streams(summary))
    if (bounds := tables.bounds(summary, wide=True)).rows:
        page.section("SLOs", bounds.without_empty_columns(), _ON_BOUNDS)
    page.section("Failed requests", tables.errors(summary))
    if summary.outages:
        page.section("Outages", tables.outages(summary), _ON_OUTAGES)
    page.section("Predicted beside measured", prediction_grid(run))
    page.section("Stages", tables.stages(summary))
    _add_latency(page, run)
    page.section("Traffic", charts.rates(run), charts.attainment(run))
    power = sentences.power(summary)
    page.section(
        "Power",
        power[0].upper() + power[1:],
        charts.power(run),
        tables.gpus(summary),
        tables.power_shares(summary),
    )
    page.section(
        "Servers",
        *gpu_bars(summary.endpoints.values()),
        tables.servers(summary, wide=True),
        *charts.servers(run),
    )
    if (triton := tables.triton(summary)).rows:
        page.section("Where the time went", charts.time_split(run), triton, _ON_TIME)
    page.section("How to repeat it", *how_to_repeat(run.manifest.command, run.manifest.scenario), _setup(run))
    return page


_ON_BOUNDS = (
    "A bound is met when its share of all scheduled requests succeeds within it, so a failure is a miss. "
    "The interval allows for misses that come in clusters, and a question mark says that it spans the "
    "target. MLPerf's rule for its Server scenario takes requests as independent; it gives the run length "
    "at which this many misses would pass."
)
_ON_OUTAGES = (
    "Recovery is the time from the loss until the traffic is within its SLOs again, on the survivors or on "
    "the servers that came back. It is 0 where the survivors took the load without a break."
)
_ON_TIME = (
    "Queue and compute time are Triton's own means, which include other clients' requests. Client time is "
    "migload's lateness in sending and reading. Network is the rest: the wire, and gRPC on both sides."
)


def _add_latency(page: Page, run: Run) -> None:
    names = list(charts.charted(run))
    left_out = len(run.summary.workloads) - len(names)
    intervals = tables.percentile_intervals(run.summary)
    page.section(
        "Latency",
        "Latency runs from the time a request was scheduled, and covers the requests that succeeded.",
        f"{plural(left_out, 'workload')} with higher attainment have no chart." if left_out else None,
        *(chart(run, name) for name in names for chart in (charts.latency, charts.distribution)),
        "The true percentiles lie in these ranges, with 95% confidence:" if intervals.rows else None,
        intervals,
    )


def _facts(summary: Summary) -> Facts:
    workloads = summary.workloads.values()
    scheduled = sum(workload.scheduled for workload in workloads)
    items: list[tuple[str, Cell]] = [
        ("Offered load", number(sum(workload.offered_rps for workload in workloads), "/s")),
        ("Goodput", number(sum(workload.goodput_rps for workload in workloads), "/s")),
        ("Requests", count(scheduled)),
        ("Succeeded", percent(sum(workload.ok for workload in workloads) / scheduled if scheduled else None)),
    ]
    if summary.power:
        items += [("Mean power", number(summary.power.mean_w, "W"))]
        items += [("Per good request", number(summary.power.j_per_good_request, "J"))]
    return Facts(items)


def _setup(run: Run) -> Grid:
    manifest, generator = run.manifest, run.summary.generator
    lag = generator.send_lag_ms
    live = manifest.origin.kind != "simulated" and lag.p50 is not None
    builds = (
        ", ".join(
            filter(
                None, (server.triton_version, server.launcher, server.backend and f"{server.backend} backend")
            )
        )
        for server in manifest.endpoints
    )
    facts = {
        "Origin": manifest.origin,
        "Started": manifest.started_at,
        "Seed": run.scenario.seed,
        "Generator": live
        and ", ".join(filter(None, (plural(generator.workers, "worker"), generator.transport))),
        "Send lag": live and f"{number(lag.p50, 'ms')} median, {number(lag.p99, 'ms')} P99",
        "Triton": "; ".join(filter(None, dict.fromkeys(builds))),
        "Hardware": _flat(manifest.hardware),
        "Versions": _flat(manifest.versions),
    }
    rows = [
        [key, str(value)] for key, value in facts.items() if value is not False and value not in (None, "")
    ]
    return Grid(["Set-up", ""], rows)


def _flat(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_flat(item)}" for key, item in value.items() if item not in (None, [], {}))
    return "; ".join(map(_flat, value)) if isinstance(value, list) else str(value)


def _csv_rows(summary: Summary) -> Iterator[dict[str, object]]:
    """A row for each workload, then one for each of its servers and stages."""

    def row(
        name: str, figures: Figures, server: str = "", stage: str = "", verdict: str = ""
    ) -> dict[str, object]:
        return (
            {"format": summary.format, "workload": name, "server": server, "stage": stage, "verdict": verdict}
            | {"scheduled": figures.scheduled}
            | {status: figures.statuses.get(status, 0) for status in STATUS_NAMES}
            | figures.model_dump(include={"offered_rps", "goodput_rps", "attainment"})
            | {f"{level}_ms": value for level, value in figures.latency_ms.model_dump().items()}
            | {"origin": str(summary.origin), "complete": str(summary.complete).lower()}
        )

    for name, workload in summary.workloads.items():
        yield row(name, workload, verdict=workload.verdict)
        for server, endpoint in summary.endpoints.items():
            if name in endpoint.workloads:
                yield row(name, endpoint.workloads[name], server=server)
        for stage in workload.stages:
            yield row(name, stage, stage=stage.name, verdict=stage.verdict)


def _cases(summary: Summary) -> Iterator[Case]:
    sound = summary.complete and summary.verdict != "invalid"
    problem = " ".join(summary.reasons) or "The run ended early."
    yield Case(
        "migload", "the run is complete and valid", "passed" if sound else "error", "" if sound else problem
    )
    for name, workload in summary.workloads.items():
        figures = "; ".join(f"{bound.label}: {percent(bound.attainment)} within" for bound in workload.bounds)
        message = " ".join(workload.reasons) or figures or ("No SLO was set." * (workload.verdict == "none"))
        yield Case(f"migload.{name}", "meets its SLO", OUTCOME_OF_VERDICT[workload.verdict], message)
