"""A run's figures as tables, for the terminal, HTML and Markdown alike."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from migload.common.wording import ABSENT, count, duration, number, percent, plural
from migload.report.blocks import Cell, Grid, Toned, verdict_cell
from migload.results.folder import Run
from migload.results.records import OTHER_ERRORS
from migload.results.summary import (
    BoundResult,
    ChainTimes,
    ErrorsResult,
    Figures,
    Percentiles,
    Summary,
    WorkloadResult,
    deciding_bound,
)
from migload.scenario.slo import (
    CHAIN_METRICS,
    LATENCY,
    METRICS,
    REQUEST_METRICS,
    TOKEN_METRICS,
    TTFT,
    figure_name,
)

_LEVELS = ("p50", "p90", "p95", "p99")
_ASSUMED = "Assumed range"


def workloads(summary: Summary, *, wide: bool) -> Grid:
    return Grid.of(
        {"Workload": name, "Requests": count(w.scheduled), "Failed": _failed(w)}
        | {"Offered\n/s": number(w.offered_rps), "Goodput\n/s": number(w.goodput_rps)}
        | _latencies(w.latency_ms, (*_LEVELS, "max") if wide else _LEVELS)
        for name, w in summary.workloads.items()
    ).decided_by("Goodput\n/s", "Failed", _heading(summary.tail(LATENCY)))


def bounds(summary: Summary, *, wide: bool) -> Grid:
    """A row for each bound, and one for whatever else decides a verdict or leaves it in doubt."""
    rows: list[list[Cell]] = []
    for name, workload in summary.workloads.items():
        for bound in workload.bounds:
            unjudged = workload.verdict == "invalid" or bound.attainment is None
            verdict = "invalid" if unjudged else "met" if bound.met else "missed"
            figures = [number(bound.observed_ms), bound.shown(bound.attainment), interval(bound)]
            cell = verdict_cell(verdict, bound.conclusive)
            rows.append([name, bound.label, *figures, cell, _mlperf(bound)])
        unexplained = workload.verdict == "missed" and all(b.met or not b.interval for b in workload.bounds)
        errors = workload.max_errors if workload.verdict != "invalid" else None
        if errors and not (errors.met and errors.conclusive and workload.bounds):
            cell = verdict_cell("met" if errors.met else "missed", errors.conclusive)
            rows.append([name, errors.label, ABSENT, percent(errors.attainment), interval(errors), cell, ""])
        elif unexplained or (not workload.bounds and workload.verdict != "none"):
            label = "steady queue" if workload.queue_growing else "max_errors"
            rows.append([name, label, *[ABSENT] * 3, verdict_cell(workload.verdict, workload.conclusive), ""])
    header = ["Workload", "SLO", "Observed\nms", "Within\nbound", "95% range", "Verdict", "MLPerf's rule"]
    grid = Grid(header, rows) if wide else Grid(header[:-1], [row[:-1] for row in rows])
    return grid.decided_by("SLO", "Observed\nms", "Verdict")


def percentile_intervals(summary: Summary) -> Grid:
    ranges = {name: w.latency_interval_ms for name, w in summary.workloads.items()}
    ranges |= {label: times.interval_ms for label, times in _end_to_end(summary).items()}
    return _ranges("Workload", ranges).without_empty_columns().decided_by(*_tails(summary))


def predicted_ranges(summary: Summary) -> Grid:
    ranges = {name: w.latency_range_ms for name, w in summary.workloads.items()}
    for (name, w), metric in itertools.product(summary.workloads.items(), TOKEN_METRICS):
        ranges[f"{name}, {METRICS[metric].label}"] = getattr(w, f"{metric}_range_ms")
    ranges |= {label: times.range_ms for label, times in _end_to_end(summary).items()}
    return _ranges(_ASSUMED if _assumed(summary) else "95% of live runs", ranges).decided_by(*_tails(summary))


def _end_to_end(summary: Summary) -> dict[str, ChainTimes]:
    return {
        f"{name}, {METRICS[metric].label}": times
        for name, workload in summary.workloads.items()
        for metric, times in workload.end_to_end().items()
    }


def _assumed(simulated: Summary) -> bool:
    return any(workload.range_origin == "assumed" for workload in simulated.workloads.values())


def _ranges(title: str, ranges: Mapping[str, Mapping[str, tuple[float | None, float | None]] | None]) -> Grid:
    rows = [
        [name, *(_range(*own.get(level, (None, None))) for level in _LEVELS)]
        for name, own in ranges.items()
        if own
    ]
    return Grid([title, *map(_heading, _LEVELS)], rows)


def streams(summary: Summary) -> Grid:
    return Grid.of(
        {"Workload": name, "Measure": METRICS[metric].label} | _latencies(values, (*_LEVELS, "max"))
        for name, w in summary.workloads.items()
        for metric in REQUEST_METRICS
        if (values := getattr(w, f"{metric}_ms"))
    ).decided_by("Measure", *_tails(summary, REQUEST_METRICS))


def chains(summary: Summary) -> Grid:
    rows: list[dict[str, Cell]] = []
    for workload in summary.workloads.values():
        if chain := workload.chain:
            left_out = summary.workloads[chain.steps[0]].scheduled - chain.started
            counts: dict[str, Cell] = {
                "End to end": " > ".join(map(" + ".join, chain.levels) if chain.levels else chain.steps),
                "Chains": count(chain.started),
                "Left out": count(left_out) if left_out else "",
                "Failed": _failures(chain.failed),
            }
            rows.append(counts | _latencies(workload.end_to_end_ms or Percentiles(), _LEVELS))
            if first := workload.end_to_end_ttft_ms:
                label = {"End to end": f"to the first token of {chain.steps[-1]}"}
                rows.append(dict.fromkeys(counts, "") | label | _latencies(first, _LEVELS))
    return Grid.of(rows).without_empty_columns().decided_by("Failed", *_tails(summary, CHAIN_METRICS))


def tokens(summary: Summary) -> Grid:
    return (
        Grid.of(
            {
                "Workload": name,
                "Prompt tokens\na request": number(w.prompt_tokens and w.prompt_tokens / w.ok),
                "Output tokens\na request": number(w.output_tokens and w.output_tokens / w.ok),
                "Output\ntokens/s": number(w.output_tokens_per_s),
                "From the\nprefix cache": percent(w.cache_hit_rate, 1),
            }
            for name, w in summary.workloads.items()
            if w.prompt_tokens or w.output_tokens
        )
        .without_empty_columns()
        .decided_by("Prompt tokens\na request", "Output tokens\na request", "Output\ntokens/s")
    )


def sessions(summary: Summary) -> Grid:
    levels = {level: f"TTFT\n{level.upper()} ms" for level in ("p50", summary.tail(TTFT))}
    return (
        Grid.of(
            {
                "Workload": name,
                "Turns": which,
                "Requests": count(turns.scheduled),
                "Failed": _failures(turns.scheduled - turns.ok),
                "Prompt\ntokens": number(turns.mean_prompt_tokens),
                "From\ncache": percent(turns.cache_hit_rate, 1),
                **{heading: number(getattr(turns.ttft_ms, level)) for level, heading in levels.items()},
                "Within\nSLO": percent(turns.attainment),
            }
            for name, w in summary.workloads.items()
            if w.sessions
            for which, turns in (("first", w.sessions.first_turns), ("later", w.sessions.later_turns))
        )
        .without_empty_columns()
        .decided_by("Turns", levels[summary.tail(TTFT)], "Within\nSLO")
    )


def server_metrics(summary: Summary) -> Grid:
    return (
        Grid.of(
            {
                "Server": name,
                "Running\nmean": number(load.running_mean, digits=2),
                "Waiting\nmean": number(load.waiting_mean, digits=2),
                "Waiting\nmax": number(load.waiting_max, digits=1),
                "KV cache used\nmean": percent(load.cache_used_mean, 1),
                "KV cache used\nmax": percent(load.cache_used_max, 1),
                "Prefix cache\nhits": percent(load.cache_hit_rate, 1),
            }
            for name, endpoint in summary.endpoints.items()
            if (load := endpoint.metrics)
        )
        .without_empty_columns()
        .decided_by("Waiting\nmean", "KV cache used\nmax")
    )


def servers(summary: Summary, *, wide: bool) -> Grid:
    rows, tails = [], _bounded(summary)[: 3 if wide else 1]
    for server, endpoint in summary.endpoints.items():
        place = {"Slice": endpoint.slice or "", "Address": endpoint.url} if wide else {}
        for name, figures in endpoint.workloads.items():
            stats = endpoint.triton.get(summary.workloads[name].model)
            batch = {"Mean\nbatch": number(stats.mean_batch if stats else None, digits=2)}
            rows.append({"Server": server, "Workload": name} | _traffic(figures, tails) | batch | place)
    return Grid.of(rows).without_empty_columns().decided_by("Workload", _heading(tails[0]), "Within\nSLO")


def triton(summary: Summary) -> Grid:
    return Grid.of(
        {
            "Server": server,
            "Model": model,
            "Requests": count(stats.requests),
            "Batches": count(stats.executions),
            "Queue\nms": number(stats.queue_ms),
            "Compute\nms": number(stats.compute_ms),
            "In server\nms": number(stats.server_ms),
            "Busy\ns": number(stats.busy_s),
        }
        for server, endpoint in summary.endpoints.items()
        for model, stats in endpoint.triton.items()
    ).decided_by("Model", "Queue\nms", "Compute\nms")


def stages(summary: Summary) -> Grid:
    tails = _bounded(summary)[:1]
    return (
        Grid.of(
            {"Workload": name, "Stage": stage.name}
            | _traffic(stage, tails)
            | {"Verdict": verdict_cell(stage.verdict)}
            for name, workload in summary.workloads.items()
            for stage in workload.stages
        )
        .without_empty_columns()
        .decided_by("Stage", _heading(tails[0]), "Verdict")
    )


def prediction(run: Run) -> Grid:
    """What the simulator predicted, beside what the run measured."""
    simulated = run.prediction()
    rows: list[list[Cell]] = []
    for name, seen in run.summary.workloads.items():
        if simulated is None or (expected := simulated.workloads.get(name)) is None:
            continue
        ranges = {LATENCY: expected.latency_range_ms}
        ranges |= {metric: getattr(expected, f"{metric}_range_ms") for metric in TOKEN_METRICS}
        ranges |= {metric: whole.range_ms for metric, whole in expected.end_to_end().items()}
        for metric, spreads in ranges.items():
            guesses, truths = _figures(expected, metric), _figures(seen, metric)
            for level in sorted(guesses.keys() & truths.keys()):
                predicted, measured = guesses[level], truths[level]
                error = f"{predicted / measured - 1:+.1%}" if predicted and measured else ABSENT
                ends = _range(*(spreads or {}).get(f"p{level:g}", (None, None)))
                figures = [number(predicted, "ms"), ends, number(measured, "ms"), error]
                rows.append([name, figure_name(metric, level), *figures])
        if seen.attainment is not None:
            rows.append(
                [name, "Attainment", percent(expected.attainment), "", percent(seen.attainment), ABSENT]
            )
            rows.append(
                [name, "Verdict", verdict_cell(expected.verdict), "", verdict_cell(seen.verdict), ABSENT]
            )
    spread = _ASSUMED if simulated and _assumed(simulated) else "95% range"
    seen_as = run.manifest.origin.kind.capitalize()
    grid = Grid(["Workload", "Figure", "Predicted", spread, seen_as, "Error"], rows)
    return grid.without_empty_columns().decided_by("Figure", "Predicted", seen_as)


def _figures(workload: WorkloadResult, metric: str) -> dict[float, float | None]:
    """By percentile: P50, P99, and those that its SLO bounds."""
    times: Percentiles | None = getattr(workload, f"{metric}_ms")
    bounded = {bound.percentile: bound.observed_ms for bound in workload.bounds if bound.metric == metric}
    return {50: times.p50, 99: times.p99, **bounded} if times else {}


def errors(summary: Summary) -> Grid:
    """Failures by kind, then by what the server or the connection said."""
    rows: list[list[Cell]] = []
    for name, workload in summary.workloads.items():
        kinds = [f"{count(n)} {kind}" for kind, n in workload.statuses.items() if n and kind != "ok"]
        if kinds:
            rows.append([name, count(workload.scheduled - workload.ok), f"total: {', '.join(kinds)}"])
        frequent = Counter(workload.errors)
        del frequent[OTHER_ERRORS]
        shown = frequent.most_common(5)
        rows += [[name, count(times), message] for message, times in shown]
        if shown and (rest := workload.scheduled - workload.ok - sum(times for _, times in shown)):
            rows.append([name, count(rest), OTHER_ERRORS])
    return Grid(["Workload", "Failed", "Cause"], rows)


def outages(summary: Summary) -> Grid:
    unrecovered = Toned("not in this run", "bad")
    return Grid.of(
        {
            "Servers lost": ", ".join(outage.endpoints),
            "At": duration(max(0.0, outage.at_s - summary.warmup_s)),
            "Back\nafter": "never" if outage.back_s is None else duration(outage.back_s - outage.at_s),
            "Requests\nlost": count(outage.lost),
            "Within SLO\nmeanwhile": percent(outage.attainment),
            "Recovered\nafter": unrecovered if outage.recovery_s is None else duration(outage.recovery_s),
        }
        for outage in summary.outages
    ).decided_by("Requests\nlost", "Recovered\nafter")


def gpus(summary: Summary) -> Grid:
    return (
        Grid.of(
            {
                "GPU": name,
                "Mean\nW": number(gpu.mean_w),
                "Max\nW": number(gpu.max_w),
                "Energy\nJ": number(gpu.energy_j),
                "Energy from": "the GPU's counter" if gpu.method == "counter" else "integrated samples",
                "SM clock\nMHz": number(gpu.metrics.get("sm_clock_mhz"), digits=2),
                "Temperature\nC": number(gpu.metrics.get("temperature_c"), digits=2),
                "Throttled": percent(gpu.throttled_share, 0),
            }
            for name, gpu in (summary.power.gpus if summary.power else {}).items()
        )
        .without_empty_columns()
        .decided_by("Mean\nW", "Energy\nJ", "Throttled")
    )


def power_shares(summary: Summary) -> Grid:
    shares = summary.power.estimated_w_by_endpoint if summary.power else {}
    return Grid.of({"Server": n, "Estimated share of GPU power, W": number(w)} for n, w in shares.items())


def _heading(figure: str) -> str:
    """`p99` or `first token P95`, on two lines."""
    metric, _, level = figure.rpartition(" ")
    return f"{metric.capitalize()}\n{level.capitalize()} ms" if metric else f"{level.capitalize()}\nms"


def _tails(summary: Summary, metrics: Iterable[str] = METRICS) -> list[str]:
    """The headings of the median, and of the percentile that matters most among some metrics."""
    bounds = (bound for w in summary.workloads.values() for bound in w.bounds if bound.metric in metrics)
    bound = deciding_bound(bounds)
    return [_heading("p50"), _heading(summary.tail(bound.metric) if bound else "p99")]


def _bounded(summary: Summary) -> list[str]:
    """The names of the bounded figures, from the one that decides, or else P99."""
    bounds = (bound for w in summary.workloads.values() for bound in w.bounds if bound.name in w.bounded_ms)
    names = dict.fromkeys(b.name for b in sorted(bounds, key=lambda bound: bound.tightness, reverse=True))
    return list(names) or ["P99"]


def _latencies(values: Percentiles, levels: tuple[str, ...]) -> dict[str, Cell]:
    return {_heading(level): number(getattr(values, level)) for level in levels}


def _traffic(figures: Figures, tails: Sequence[str]) -> dict[str, Cell]:
    load = {"Offered\n/s": number(figures.offered_rps), "Failed": _failed(figures)}
    known = {level.upper(): getattr(figures.latency_ms, level) for level in _LEVELS} | figures.bounded_ms
    latencies = {_heading(name): number(known.get(name)) for name in ("P50", *tails)}
    return load | latencies | {"Within\nSLO": percent(figures.attainment)}


def _failed(figures: Figures) -> Cell:
    return _failures(figures.scheduled - figures.ok)


def _failures(failed: int) -> Cell:
    return Toned(count(failed), "bad") if failed else "0"


def interval(check: BoundResult | ErrorsResult) -> str:
    shown = check.shown if isinstance(check, BoundResult) else percent
    return "-".join(map(shown, check.interval)).replace("%-", "-") if check.interval else ABSENT


def _range(low: float | None, high: float | None) -> str:
    if low is None:
        return ABSENT if high is None else f"<{number(high)}"
    return f">{number(low)}" if high is None else f"{number(low)} to {number(high)}"


def _mlperf(bound: BoundResult) -> str:
    if bound.mlperf is None:
        return ""
    return "passed" if bound.mlperf.passed else f"needs {plural(bound.mlperf.requests_needed, 'request')}"
