"""The main table of each result but a run. The columns have the names of the stored keys."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from migload.planning.plan import Plan
from migload.scenario.slo import METRICS
from migload.spot.serve.mix import SpotServing
from migload.spot.train.strategies import SpotTraining
from migload.studies.capacity.document import CapacityStudy
from migload.studies.compare.document import Comparison
from migload.studies.peak.document import PeakStudy
from migload.studies.power.document import PowerStudy
from migload.studies.profile.document import ProfileStudy

Row = dict[str, Any]

_PERCENTILES = ("p50", "p90", "p95", "p99")


def as_table(rows: Iterable[Row]) -> pa.Table:
    """A column that no row has a value in is one of numbers, so that it can still be computed with."""
    rows = list(rows)
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    return pa.table(
        {
            name: pa.array(values, pa.float64() if set(values) == {None} else None)
            for name, values in columns.items()
        }
    )


def trials(study: CapacityStudy) -> Iterator[Row]:
    for trial in study.trials:
        yield (
            _keys(trial, "purpose rps goodput_rps outcome conclusive")
            | _by_workload({name: _figures(point) for name, point in trial.workloads.items()}, study.scenario)
            | _keys(trial, "duration_s mean_w j_per_good_request folder")
            | _origin(study.origin)
        )


def layouts(study: Comparison) -> Iterator[Row]:
    for layout in study.layouts:
        yield (
            {"layout": layout.name}
            | _keys(layout, "rank verdict conclusive capacity_rps")
            | _keys(layout.capacity, "low_rps high_rps limit")
            | _by_workload(
                {name: _figures(point) for name, point in layout.workloads.items()}, study.scenario
            )
            | _keys(layout, "gpus j_per_good_request j_per_output_token")
            | {"gpus_needed": layout.sizing and layout.sizing.gpus}
            | {"cost_per_million": layout.sizing and layout.sizing.cost_per_million, "reason": layout.reason}
            | _origin(layout.origin)
        )


def layouts_at_peak(study: PeakStudy) -> Iterator[Row]:
    for layout in study.layouts:
        yield (
            {"layout": layout.name}
            | _keys(layout, "rank verdict holds")
            | _by_workload({name: _figures(each) for name, each in layout.predicted.items()}, study.scenario)
            | _keys(layout, "gpus reason")
            | _origin(study.origin)
        )


def slices(plan: Plan) -> Iterator[Row]:
    """A slice has the times of its workloads over the whole fleet, and of several, the longest."""
    for index, gpu in enumerate(plan.gpus):
        for entry in gpu.slices:
            names = plan.workloads_of(entry)
            times = [pair for name in names for pair in _times(plan.predicted[name]).items()]
            yield (
                {"gpu": index, "node": gpu.node, "gpu_type": gpu.type}
                | _keys(entry, "slice start model pool")
                | {"workloads": ", ".join(names)}
                | _keys(entry, "rate capacity_rps")
                | {column: max(ms for other, ms in times if other == column) for column, _ in times}
                | _keys(entry, "max_batch instances queue_delay batch_ms")
                | _keys(gpu, "power_limit_w clock_mhz assumed")
                | _origin(plan.origin)
            )


def settings(study: PowerStudy) -> Iterator[Row]:
    for job in study.jobs:
        for point in job.points:
            yield (
                _keys(job, "job unit")
                | _keys(point.setting, "power_limit_w clock_mhz")
                | {"best": point.setting == job.best}
                | _keys(point, "mean_w j_per_unit units_per_s saving slowdown")
                | _by_workload({n: {"latency_ms": ms} for n, ms in point.latency_ms.items()}, study.scenario)
                | {f"bound_ms.{name}": ms for name, ms in point.bound_ms.items()}
                | _keys(point, "runs rejected")
                | _origin("made-up" if study.made_up else study.origin)
            )


def points(study: ProfileStudy) -> Iterator[Row]:
    return (row.model_dump() for row in study.rows)


def mixes(result: SpotServing) -> Iterator[Row]:
    return (mix.model_dump() | _origin(result.origin) for mix in result.frontier)


def strategies(result: SpotTraining) -> Iterator[Row]:
    for name, strategy in result.strategies.items():
        yield {"strategy": name} | strategy.model_dump(exclude={"replay"}) | _origin(result.origin)


def _keys(record: BaseModel, names: str) -> Row:
    return {name: getattr(record, name) for name in names.split()}


def _origin(origin: object) -> Row:
    return {"origin": origin and str(origin)}


def _by_workload(figures: Mapping[str, Row], scenario: Mapping[str, Any]) -> Row:
    """With several workloads, each column ends in a workload's name."""
    several = len(scenario.get("workloads", figures)) > 1
    return {
        column + f".{name}" * several: value for name, row in figures.items() for column, value in row.items()
    }


def _figures(result: BaseModel) -> Row:
    # The first release stored only these two percentiles.
    first = {name: value for name, value in result if name in ("p50_ms", "p99_ms")}
    return _keys(result, "attainment") | _times(result) | first


def _times(result: BaseModel) -> dict[str, float]:
    return {
        f"{metric}_" * (not facts.bare) + f"{name}_ms": value
        for metric, facts in METRICS.items()
        for name, value in getattr(result, f"{metric}_ms", None) or ()
        if name in _PERCENTILES and value is not None
    }
