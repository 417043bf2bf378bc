"""A plan's figures as tables, for the terminal and HTML alike."""

import itertools
from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any

from migload.common.wording import duration, listing, money, number, percent
from migload.planning.format.fleet import PlannedChain, PlannedGpu
from migload.planning.format.latencies import Prediction
from migload.planning.plan import Plan
from migload.planning.report import sentences
from migload.profiles.rows import CPU
from migload.report.blocks import Cell, Facts, Grid, verdict_cell
from migload.scenario.slo import CHAIN_METRICS, METRICS, TOKEN_METRICS

_FIGURES = attrgetter("slice", "max_batch", "instances", "batch_ms", "rate", "capacity_rps")
_CHANGES = {"traffic": "{:.0%} more traffic", "slo": "SLOs {:.0%} looser", "speed": "Slices {:.0%} slower"}


def contents(gpu: PlannedGpu) -> str:
    limits = (f" (max_batch {s.max_batch})" * bool(s.max_batch and not s.instances) for s in gpu.slices)
    names = [f"{entry.slice} {entry.group}{limit}" for entry, limit in zip(gpu.slices, limits, strict=True)]
    return ", ".join(f"{n} x " * (n > 1 or gpu.type == CPU) + name for name, n in Counter(names).items())


def what_ifs(plan: Plan) -> Grid:
    rows = [["As planned", f"{plan.gpu_count:,}", _cost(plan.cost_per_hour)]] if plan.what_if else []
    for case in plan.what_if:
        gpus = "no fleet" if case.gpu_count is None else f"{case.gpu_count:,}"
        rows.append([_CHANGES[case.change].format(case.factor - 1), gpus, _cost(case.cost_per_hour)])
    header = (
        sentences.marked(plan, text) for text in (sentences.unit_heading(plan), "Fleet's cost\nper hour")
    )
    return Grid(["What if", *header], rows).without_empty_columns()


def _cost(amount: float | None) -> str:
    return money(amount) if amount else ""


def peaks(plan: Plan) -> Grid:
    return Grid.of(
        {
            "Trace": name,
            "Span": duration(trace.span_s),
            "Mean\n/s": number(traffic.mean_rps),
            "Peak\n/s": number(traffic.peak_rps),
            "Peak at": trace.peak_time,
        }
        for name, traffic in plan.traffic.items()
        if (trace := traffic.trace)
    )


def facts(plan: Plan) -> Facts:
    items: list[tuple[str, Cell]] = [
        (sentences.unit_heading(plan), f"{plan.gpu_count:,}"),
        ("Lower bound", f"{plan.lower_bound:,}"),
        ("Traffic it can take", percent(plan.holds, 0)),
    ]
    if plan.cost_per_hour:
        items.append(("Fleet's cost per hour", money(plan.cost_per_hour)))
    if plan.estimated_w:
        items.append(("Estimated power", number(plan.estimated_w, "W")))
    return Facts([(sentences.marked(plan, label), value) for label, value in items])


def nodes(plan: Plan) -> Grid:
    """Nodes that hold the same share a row."""
    held = defaultdict[int, dict[str, float]](lambda: defaultdict(float))
    for gpu in (gpu for gpu in plan.gpus if gpu.node is not None):
        for entry in gpu.slices:
            held[gpu.node or 0][entry.group] += entry.capacity_rps / plan.sizes[entry.group].rate
    rows = defaultdict[str, list[str]](list)
    for node, own in held.items():
        rows[", ".join(f"{name} {percent(own[name], 0)}" for name in plan.sizes if name in own)].append(
            str(node)
        )
    header = ["Nodes", sentences.marked(plan, "The share of each model's traffic that one can take")]
    return Grid(header, [[listing(numbers, 6), text] for text, numbers in rows.items()])


def gpu_label(gpu: PlannedGpu, count: int) -> str:
    return f"{count} x {sentences.hardware(gpu)}"


def workloads(plan: Plan) -> Grid:
    rows: list[list[Cell]] = []
    for name, result in plan.predicted.items():
        model, latency = plan.sizes[result.group], result.latency_ms
        load = [str(model.slices), percent(model.rate / model.capacity_rps, 0)]
        figures = [number(latency.p50), number(latency.p99), percent(result.attainment)]
        rows.append([name, result.slo, *load, *figures, verdict_cell(result.verdict)])
    header = ["SLO", "Slices", "Load", "P50\nms", "P99\nms", "Attainment", "Verdict"]
    return Grid([sentences.marked(plan, "Workload"), *header], rows)


def streams(plan: Plan) -> Grid:
    return Grid.of(
        {sentences.marked(plan, "Tokens"): name} | _token_times(result)
        for name, result in plan.predicted.items()
        if result.ttft_ms
    ).without_empty_columns()


def _token_times(result: Prediction) -> dict[str, Cell]:
    return {
        f"{label}\n{level.upper()}, ms": number(getattr(times, level)) if times else ""
        for label, times in (
            ("First token", result.ttft_ms),
            ("Per token", result.tpot_ms),
            ("Gap", result.gap_ms),
        )
        for level in ("p50", "p99")
    }


def token_costs(plan: Plan) -> Grid:
    return Grid.of(
        {
            sentences.marked(plan, "Model"): name,
            "Prompt\ntokens/s": number(own.prompt_tokens_per_s),
            "Output\ntokens/s": number(own.output_tokens_per_s) if own.output_tokens_per_s else "",
            "Joules for a\nmillion tokens": number(own.j_per_million) if own.j_per_million else "",
            "Cost of a\nmillion tokens": _cost(own.cost_per_million),
        }
        for name, own in plan.tokens.items()
    ).without_empty_columns()


def chains(plan: Plan) -> Grid:
    def budget(chain: PlannedChain, step: str) -> str:
        beside = f" at P{chain.percentiles[step]:.5g}" if step in chain.percentiles else ""
        return f"{step} {number(chain.budgets_ms[step])}{beside}"

    def budgets(last: str, metric: str) -> str:
        return "; ".join(
            (", " if chain.percentiles else " + ").join(budget(chain, step) for step in chain.budgets_ms)
            for chain in plan.chains
            if (chain.last, chain.metric) == (last, metric)
        )

    return Grid.of(
        {
            sentences.marked(plan, "End to end"): name + ", first token" * bool(METRICS[metric].tokens),
            "P50\nms": number(whole.p50),
            "P99\nms": number(whole.p99),
            "Each step's budget\nms": budgets(name, metric),
        }
        for name, result in plan.predicted.items()
        for metric in CHAIN_METRICS
        if (whole := getattr(result, f"{metric}_ms"))
    ).without_empty_columns()


def ranges(plan: Plan) -> Grid:
    by_row = {name: result.latency_range_ms for name, result in plan.predicted.items()}
    for (name, result), metric in itertools.product(plan.predicted.items(), (*TOKEN_METRICS, *CHAIN_METRICS)):
        by_row[f"{name}, {METRICS[metric].label}"] = getattr(result, f"{metric}_range_ms")
    rows = [
        [name, *(" to ".join(map(number, own.get(level, ()))) for level in ("p50", "p99"))]
        for name, own in by_row.items()
        if own
    ]
    heading = "Assumed range" if plan.margin_assumed else sentences.marked(plan, "95% range")
    return Grid([heading, "P50\nms", "P99\nms"], rows)


def ranges_note(plan: Plan) -> str | None:
    note = (
        "The ranges allow for drift, stalls and one run's chance. Attainment is at the slow end of the drift."
    )
    return note if ranges(plan).rows else None


def slices(plan: Plan) -> Grid:
    kinds = Counter[tuple[Any, ...]](
        (s.group, sentences.hardware(gpu), *_FIGURES(s)) for gpu in plan.gpus for s in gpu.slices
    )
    rows = [
        [model, gpu, name, f"{count:,}", str(batch or ""), str(instances or ""), *map(number, figures)]
        for (model, gpu, name, batch, instances, *figures), count in sorted(kinds.items())
    ]
    header = ["Model", "Type", "Slice", "Count", "Batch limit", "Instances", "Full batch, ms"]
    return Grid([*header, "Rate each, /s", "Capacity each, /s"], rows).without_empty_columns()
