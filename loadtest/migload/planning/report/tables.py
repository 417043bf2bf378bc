"""A plan's figures as tables, for the terminal and HTML alike."""

from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any

from migload.common.wording import duration, listing, money, number, percent
from migload.planning.format.fleet import PlannedChain, PlannedGpu
from migload.planning.plan import Plan
from migload.planning.report import sentences
from migload.profiles.rows import CPU
from migload.report.blocks import Cell, Facts, Grid

_FIGURES = attrgetter("slice", "max_batch", "instances", "batch_ms", "rate", "capacity_rps")
_CHANGES = {"traffic": "{:.0%} more traffic", "slo": "SLOs {:.0%} looser", "speed": "Slices {:.0%} slower"}


def contents(gpu: PlannedGpu) -> str:
    limits = (f" (max_batch {s.max_batch})" * bool(s.max_batch and not s.instances) for s in gpu.slices)
    names = [f"{entry.slice} {entry.group}{limit}" for entry, limit in zip(gpu.slices, limits, strict=True)]
    return ", ".join(f"{n} x " * (n > 1 or gpu.type == CPU) + name for name, n in Counter(names).items())


def what_ifs(plan: Plan) -> Grid:
    """Each is sized by the plan's own rules, from nothing."""
    rules, count, cost = plan.rules, plan.gpu_count, plan.cost_per_hour
    if plan.changes and plan.changes.fresh_gpu_count != count:
        count, cost = plan.changes.fresh_gpu_count, None
    rows = [["The same traffic", f"{count:,}", _cost(cost)]] if plan.what_if else []
    for case in plan.what_if:
        label = _CHANGES[case.change].format(case.factor - 1)
        if case.change == "traffic" and rules.headroom:
            label += f", so {case.factor * (1 + rules.headroom):.0%} with the headroom"
        rows.append(
            [
                label,
                "no fleet" if case.gpu_count is None else f"{case.gpu_count:,}",
                _cost(case.cost_per_hour),
            ]
        )
    title = "What if" + ", planned from nothing" * bool(plan.changes)
    title += f", with {rules.headroom:.0%} of headroom kept" * bool(rules.headroom)
    header = (
        sentences.marked(plan, text) for text in (sentences.unit_heading(plan), "Fleet's cost\nper hour")
    )
    return Grid([title, *header], rows).without_empty_columns()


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
    ).decided_by("Peak\n/s", "Peak at")


def facts(plan: Plan) -> Facts:
    items: list[tuple[str, Cell]] = [
        (sentences.unit_heading(plan), f"{plan.gpu_count:,}"),
    ]
    if plan.confirmed is not False:
        taken = "Traffic it can take" + " after a loss" * bool(plan.rules.loss)
        taken += ", using up the headroom" * bool(plan.rules.headroom)
        items.append((taken, percent(plan.holds, 0 if plan.fits else 1)))
    if plan.rules.gpu_budget:
        items.append((f"{sentences.unit_heading(plan)} needed", f"{plan.fewest_gpus:,}"))
    return Facts([(sentences.marked(plan, label), value) for label, value in items] + running_costs(plan))


def running_costs(plan: Plan) -> list[tuple[str, Cell]]:
    items = []
    if plan.cost_per_hour:
        items.append(("Fleet's cost per hour", money(plan.cost_per_hour)))
    if plan.estimated_w:
        items.append(("Estimated power", number(plan.estimated_w, "W")))
    return [(sentences.marked(plan, label), value) for label, value in items]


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


def token_costs(plan: Plan) -> Grid:
    return (
        Grid.of(
            {
                sentences.marked(plan, "Model"): name,
                "Prompt\ntokens/s": number(own.prompt_tokens_per_s),
                "Output\ntokens/s": number(own.output_tokens_per_s) if own.output_tokens_per_s else "",
                "Joules for a\nmillion tokens": number(own.j_per_million) if own.j_per_million else "",
                "Cost of a\nmillion tokens": _cost(own.cost_per_million),
            }
            for name, own in plan.tokens.items()
        )
        .without_empty_columns()
        .decided_by("Output\ntokens/s", "Cost of a\nmillion tokens", "Joules for a\nmillion tokens")
    )


def chains(plan: Plan) -> Grid:
    def budget(chain: PlannedChain, step: str) -> str:
        beside = f" at P{chain.percentiles[step]:.5g}" if step in chain.percentiles else ""
        return f"{step} {number(chain.budgets_ms[step])}{beside}"

    return Grid.of(
        {
            "Chain to": chain.last,
            "Bound": str(chain.bound),
            sentences.marked(plan, "Each step's budget\nms"): (", " if chain.percentiles else " + ").join(
                budget(chain, step) for step in chain.budgets_ms
            ),
        }
        for chain in plan.chains
    )


def slices(plan: Plan) -> Grid:
    kinds = Counter[tuple[Any, ...]](
        (s.group, sentences.hardware(gpu), *_FIGURES(s)) for gpu in plan.gpus for s in gpu.slices
    )
    rows = [
        [model, gpu, name, f"{count:,}", str(batch or ""), str(instances or ""), *map(number, figures)]
        for (model, gpu, name, batch, instances, *figures), count in sorted(kinds.items())
    ]
    header = ["Model", "Type", "Slice", "Count", "Batch limit", "Instances", "Full batch, ms"]
    return (
        Grid([*header, "Rate each, /s", "Capacity each, /s"], rows)
        .without_empty_columns()
        .decided_by("Slice", "Count", "Capacity each, /s")
    )
