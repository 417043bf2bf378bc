"""One run's results: in the terminal, and as report.html, summary.md, summary.csv and junit.xml."""

from collections.abc import Callable, Iterator
from pathlib import Path

from migload.common.csv_output import write_named_rows
from migload.common.files import write_atomically
from migload.common.wording import count, duration, listing, number, percent, plural
from migload.load.outcomes import STATUS_NAMES
from migload.report import run_charts as charts
from migload.report import run_sentences as sentences
from migload.report import run_tables as tables
from migload.report.blocks import Cell, Facts, Grid, Linked, Notices, Toned, verdict_tone
from migload.report.conditions import setup_grid
from migload.report.gpus import gpu_bars, shared_slices
from migload.report.junit import OUTCOME_OF_VERDICT, Case, write_junit
from migload.report.page import Page, plotly_script
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks, trace_sentences
from migload.results.folder import Run, open_run
from migload.results.manifest import Manifest
from migload.results.summary import Figures, Percentiles, Summary, WorkloadResult
from migload.scenario.slo import METRICS

_CsvRow = dict[str, object]

TRIALS = "trials"
_LIBRARY = "plotly.min.js"


def write_trial_reports(study: Path, remark: Callable[[Path], str | None]) -> None:
    """A page for each run under a study's folder. They share one copy of the chart library.

    `remark` gives what the study makes of a run's folder, where that is not the run's own verdict.
    """
    runs = sorted(summary.parent for summary in study.glob(f"{TRIALS}/*/summary.json"))
    if runs:
        write_atomically(study / _LIBRARY, plotly_script())
    for folder in runs:
        page = run_page(open_run(folder))
        if text := remark(folder):
            page.lead, page.tone = f"{text} By itself: {page.lead}", "warn"
        page.write(folder / "report.html")


def write_run_report(run: Run) -> None:
    run_page(run).write(run.folder / "report.html", run.folder / "summary.md")
    write_named_rows(run.folder / "summary.csv", list(_csv_rows(run.summary)))
    write_junit(run.folder / "junit.xml", "migload run", list(_cases(run.summary)), run.summary.duration_s)


def print_run(run: Run) -> None:
    summary = run.summary
    say()
    say(", ".join(sentences.badges(summary)), label="Run: ")
    for sentence in trace_sentences(run.manifest.traffic):
        say(sentence, label="Traffic: ")
    print_grids(
        tables.workloads(summary, wide=False),
        tables.chains(summary),
        tables.streams(summary),
        tables.predicted_ranges(summary),
        tables.tokens(summary),
        tables.sessions(summary),
        tables.server_metrics(summary),
        tables.servers(summary, wide=False) if len(summary.endpoints) > 1 else None,
        tables.stages(summary),
        tables.errors(summary),
        tables.outages(summary),
        tables.prediction(run),
        tables.bounds(summary, wide=False),
    )
    say()
    if shared := shared_slices(summary.endpoints.values()):
        say(shared)
    say(sentences.power(summary), label="Power: ")
    say_warnings(summary.warnings)
    say()
    say(sentences.lead(summary), verdict_tone(summary.verdict), bold=True)
    for reason in summary.reasons:
        say(reason, label="- ")
    if advice := sentences.not_conclusive(summary):
        say(advice, "warn")
    report = run.folder / "report.html"
    say_path(*(("Report", report) if report.exists() else ("Results", run.folder)))


def run_page(run: Run) -> Page:
    summary = run.summary
    tone = verdict_tone(summary.verdict)
    page = Page("Run report", sentences.lead(summary), tone, sentences.badges(summary))
    if (place := run.folder.resolve().parent).name == TRIALS and (place.parent / _LIBRARY).is_file():
        page.parent, page.library = Linked("Back to the study", "../../report.html"), f"../../{_LIBRARY}"
    warnings = [*filter(None, [sentences.not_conclusive(summary)]), *summary.warnings]
    page.section("", Notices(summary.reasons, tone), Notices(warnings), _facts(summary))
    if (bounds := tables.bounds(summary, wide=True)).rows:
        page.section("SLOs", bounds.without_empty_columns(), _ON_BOUNDS)
    page.section(
        "Workloads", tables.workloads(summary, wide=True), tables.chains(summary), tables.streams(summary)
    )
    page.section("Failed requests", tables.errors(summary))
    if summary.outages:
        page.section("Outages", tables.outages(summary), _ON_OUTAGES)
    page.section("Predicted and measured", tables.prediction(run))
    page.section("Stages", tables.stages(summary))
    if (tokens := tables.tokens(summary)).rows or run.timeline.tokens:
        times = [chart for name in charts.charted(run) for chart in charts.token_times(run, name)]
        page.section("Tokens", tokens, _ON_TOKENS if times else None, *times)
    if (sessions := tables.sessions(summary)).rows:
        page.section("Sessions", sessions, _ON_SESSIONS)
    _add_latency(page, run)
    page.section("Traffic", charts.rates(run), charts.attainment(run))
    page.section("Traces", *trace_blocks(run.manifest.traffic, run.manifest.duration_s))
    page.section("Inputs", *_inputs(run.manifest))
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
        shared_slices(summary.endpoints.values()),
        tables.servers(summary, wide=True),
        tables.server_metrics(summary),
        *_unknowns(summary),
        *charts.servers(run),
    )
    if (triton := tables.triton(summary)).rows:
        page.section("Where the time went", charts.time_split(run), triton, _ON_TIME)
    layouts = [summary.layout] if summary.layout else None
    random = any(w.rate and w.arrivals.process == "poisson" for w in run.scenario.workloads)
    chance = _ON_CHANCE if random else None
    manifest = run.manifest
    users = f"The command asks for {plural(manifest.users, 'user')}." if manifest.users else None
    changed = (
        "Rate Scale was changed during the run. These are the first rates." if manifest.rate_scale else None
    )
    notes = users, changed, chance
    return page.conditions(manifest.command, manifest.scenario, *notes, layouts=layouts, setup=_setup(run))


_ON_CHANCE = "These rates are means. Arrivals are random, so one run offers somewhat more or less."
_ON_BOUNDS = (
    "A bound is met when its percentile's share of all scheduled requests succeed within it, so a failure "
    "counts as a miss. The 95% range allows for misses that come in clusters. A row is not conclusive if its "
    "range includes its target. MLPerf's rule for its Server scenario assumes independent requests, and "
    "gives the number of requests at which this many misses would pass."
)
_ON_TOKENS = (
    "Time to first token runs from the scheduled time to the first text. Time per output token is the time "
    "from there to the last text, over the tokens after the first. Latency ends at the last text. Tokens "
    "are the server's own counts. A request is good only if it is within a bound on each of its metrics."
)
_ON_SESSIONS = (
    "Each turn is a request, and counts in the time in which it was due. A later turn carries the history, "
    "and goes to the same server. A session goes on after a turn that failed."
)
_ON_OUTAGES = (
    "Recovery is the time from the loss until the traffic is within its SLOs again, on the remaining servers "
    "or on those that came back. It is 0 if the remaining servers kept the SLOs throughout."
)
_ON_TIME = (
    "Queue and compute time are Triton's own means, which include other clients' requests. Client time is "
    "migload's own delay in sending and reading. Network is the rest: the wire, and gRPC on both sides."
)


def _unknowns(summary: Summary) -> list[str]:
    """What the servers could not tell. Those with the same reason share a sentence."""
    servers: dict[str, list[str]] = {}
    for name, endpoint in summary.endpoints.items():
        for reason in filter(None, (endpoint.triton_absent, endpoint.metrics_absent)):
            servers.setdefault(reason, []).append(name)
    return [f"{listing(names)}: {reason}" for reason, names in servers.items()]


def _add_latency(page: Page, run: Run) -> None:
    names = list(charts.charted(run))
    left_out = len(run.summary.workloads) - len(names)
    intervals = tables.percentile_intervals(run.summary)
    page.section(
        "Latency",
        "Latency runs from the time a request was scheduled, and covers the requests that succeeded.",
        f"{plural(left_out, 'workload')} with higher attainment have no chart." if left_out else None,
        *(chart(run, name) for name in names for chart in (charts.latency, charts.distribution)),
        *(
            chart
            for name in names
            for chart in (*charts.stream_times(run, name), *charts.end_to_end(run, name))
        ),
        "The true percentiles lie in these ranges, with 95% confidence:" if intervals.rows else None,
        intervals,
        tables.predicted_ranges(run.summary),
    )


def _facts(summary: Summary) -> Facts:
    workloads = summary.workloads.values()
    scheduled = sum(workload.scheduled for workload in workloads)
    items: list[tuple[str, Cell]] = [
        *_deciding_facts(summary),
        ("Offered load", number(summary.offered_rps, "/s")),
        ("Goodput", number(summary.goodput_rps, "/s")),
        ("Requests", count(scheduled)),
        ("Succeeded", percent(sum(workload.ok for workload in workloads) / scheduled if scheduled else None)),
    ]
    if rates := [w.output_tokens_per_s for w in workloads if w.output_tokens_per_s is not None]:
        items += [("Output tokens", number(sum(rates), "/s"))]
    if summary.power:
        items += [("Mean power", number(summary.power.mean_w, "W"))]
        items += [("Per good request", number(summary.power.j_per_good_request, "J"))]
    if summary.power and summary.power.j_per_output_token is not None:
        items += [("Per output token", number(summary.power.j_per_output_token, "J"))]
    return Facts(items)


def _deciding_facts(summary: Summary) -> Iterator[tuple[str, Cell]]:
    """The bounded figures of the workload that decides."""
    if not (deciding := summary.deciding):
        return
    name, workload = deciding[0], summary.workloads[deciding[0]]
    for bound in sorted(workload.bounds, key=lambda bound: bound.tightness, reverse=True)[:3]:
        label = bound.name[0].upper() + bound.name[1:] + f" of {name}" * (len(summary.workloads) > 1)
        over = workload.verdict == "missed" and (bound.observed_ms or 0) > bound.limit_ms
        figure = Toned(number(bound.observed_ms, "ms"), "bad" if over else "plain")
        yield f"{label}, SLO {duration(bound.limit_ms / 1000)}", figure


def _setup(run: Run) -> Grid:
    manifest, generator = run.manifest, run.summary.generator
    lag = generator.send_lag_ms
    live = manifest.origin.kind != "simulated" and lag.p50 is not None
    builds = (
        _joined(server.triton_version, server.launcher, server.backend and f"{server.backend} backend")
        for server in manifest.endpoints
        if not server.product
    )
    others = (_joined(server.product, server.launcher) for server in manifest.endpoints if server.product)
    facts = {
        "Origin": manifest.origin,
        "Started": manifest.started_at,
        "Seed": str(run.scenario.seed),
        "Generator": live and _joined(plural(generator.workers, "worker"), generator.transport),
        "Send lag": live and f"{number(lag.p50, 'ms')} median, {number(lag.p99, 'ms')} P99",
        "Triton": "; ".join(filter(None, dict.fromkeys(builds))),
        "Other servers": "; ".join(dict.fromkeys(others)),
        "Hardware": manifest.hardware,
        "Versions": manifest.versions,
    }
    return setup_grid(facts)


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _csv_rows(summary: Summary) -> Iterator[_CsvRow]:
    """A row for each workload, then one for each of its servers and stages. `scope` tells them apart."""
    chained = any(workload.chain for workload in summary.workloads.values())

    def row(
        name: str,
        figures: Figures,
        server: str = "",
        stage: str = "",
        verdict: str = "",
        whole: Percentiles | None = None,
    ) -> _CsvRow:
        return (
            {"format": summary.format, "workload": name, "server": server, "stage": stage, "verdict": verdict}
            | {"scheduled": figures.scheduled}
            | {status: figures.statuses.get(status, 0) for status in STATUS_NAMES}
            | figures.model_dump(include={"offered_rps", "goodput_rps", "attainment"})
            | {f"{level}_ms": value for level, value in figures.latency_ms.model_dump().items()}
            | {"origin": str(summary.origin), "complete": str(summary.complete).lower()}
            | {"scope": "server" if server else "stage" if stage else "total"}
            | {f"end_to_end_{level}_ms": ms for level, ms in (whole or Percentiles()) if chained}
        )

    for name, workload in summary.workloads.items():
        total = row(name, workload, verdict=workload.verdict, whole=workload.end_to_end_ms)
        yield total | _token_cells(workload)
        for server, endpoint in summary.endpoints.items():
            if name in endpoint.workloads:
                yield row(name, endpoint.workloads[name], server=server)
        for stage in workload.stages:
            yield row(name, stage, stage=stage.name, verdict=stage.verdict)


def _token_cells(workload: WorkloadResult) -> _CsvRow:
    """Only a run with tokens has these columns."""
    cells = workload.model_dump(include={"prompt_tokens", "output_tokens", "output_tokens_per_s"})
    for metric in (name for name, facts in METRICS.items() if facts.tokens):
        times = getattr(workload, f"{metric}_ms")
        cells |= {f"{metric}_{level}_ms": ms for level, ms in times or () if level not in ("max", "mean")}
    return {column: value for column, value in cells.items() if value is not None}


def _cases(summary: Summary) -> Iterator[Case]:
    valid = summary.complete and summary.verdict != "invalid"
    problem = "" if valid else " ".join(summary.reasons) or "The run ended early."
    yield Case("migload", "the run is complete and valid", "passed" if valid else "error", problem)
    for name, workload in summary.workloads.items():
        figures = "; ".join(
            f"{bound.label}: {bound.shown(bound.attainment)} within" for bound in workload.bounds
        )
        message = " ".join(workload.reasons) or figures or ("No SLO was set." * (workload.verdict == "none"))
        for metric, (times, *_) in workload.end_to_end().items():
            tail = f"P50 {number(times.p50, 'ms')}, P99 {number(times.p99, 'ms')}"
            message += f"\n{METRICS[metric].label.capitalize()}: {tail}"
        yield Case(f"migload.{name}", "meets its SLO", OUTCOME_OF_VERDICT[workload.verdict], message)


def _inputs(manifest: Manifest) -> Iterator[str | Grid]:
    if not manifest.inputs:
        return
    yield " ".join(f"{name}: {inputs}." for name, inputs in manifest.inputs.items())
    yield Grid.of(
        {"Workload": name, "Requests": line}
        for name, own in manifest.inputs.items()
        if own.prompts
        for line in own.prompts.lines()
    )
    yield Grid.of(
        {"Workload": name, "Input": t.name, "Type": t.datatype, "Shape": t.shape, "Values": t.source}
        for name, inputs in manifest.inputs.items()
        for t in inputs.tensors
    )
    if any(inputs.shapes > 1 for inputs in manifest.inputs.values()):
        yield "Triton batches only requests of the same shape. A workload's 'pad' gives it fewer shapes."
