"""How each of two results came about, and what differs between them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from migload.common.wording import duration, listing, number
from migload.load.schedules.description import TrafficSummary
from migload.report.layouts import layout_notation
from migload.results.manifest import EndpointInfo, Manifest, Origin
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.studies.diff.document import TOPICS, Change, Diff, Difference, Kind, Topic

# Any other key of a workload says what is sent, and any other of a scenario is a setting.
_WORKLOAD_TOPICS: dict[str, Topic] = {
    **dict.fromkeys(("model", "version", "processor"), "models"),
    **dict.fromkeys(("routing", "pad", "check", "stream", "binary", "growth"), "settings"),
}
_SCENARIO_TOPICS: dict[str, Topic] = {"server": "servers", "devices": "servers", "profile": "models"}
# Other facts stand for these, or they may hold secrets.
_UNLISTED = {"format", "workloads", "models", "layouts", "endpoints", "model_repository", "metadata", "tls"}
# Two checkouts hold the same file under different paths.
_PATH_KEYS = {"file", "data", "processor", "profile", "source", "weights"}
_SERVER_KEYS = ("product", "triton_version", "launcher", "backend", "gpu_type", "limits")


class Fact(NamedTuple):
    topic: Topic
    subject: str
    workload: str | None = None
    layout: str | None = None


@dataclass
class Side:
    folder: Path
    origin: Origin
    command: Sequence[str]
    scenario: Scenario | None
    layouts: Sequence[str] | None = None
    """Those of the scenario that ran. By default, all."""
    given: dict[Fact, str] = field(default_factory=dict)
    """A fact that is not here was not set."""
    recorded: dict[Fact, str] = field(default_factory=dict)
    """A fact that is not here is not known, so it differs from nothing."""

    def add_scenario(self, scenario: Scenario, mix_rps: float | None = None) -> None:
        """A search multiplies the traffic, so with `mix_rps` a rate counts only as a share of that."""
        for workload in scenario.scaled(1 / mix_rps).workloads if mix_rps else scenario.workloads:
            self._add_workload(workload, as_share=bool(mix_rps))
        for key, text in keys_of(scenario, _UNLISTED).items():
            self.given[Fact(_SCENARIO_TOPICS.get(key, "settings"), key)] = text
        for name, spec in scenario.models.items():
            self.given |= {Fact("models", f"{name} {key}"): text for key, text in keys_of(spec).items()}
        if scenario.endpoints:
            endpoints = (
                _text(_set_in(each, _UNLISTED - {"models", "workloads"})) for each in scenario.endpoints
            )
            self.given[Fact("servers", "endpoints")] = "; ".join(endpoints)

    def _add_workload(self, workload: Workload, *, as_share: bool) -> None:
        name, slo, arrivals = workload.name, workload.slo, workload.arrivals
        self.given[Fact("traffic", "", name)] = "sent"
        keys = keys_of(workload, {"name", "slo", "arrivals", "rate"}) | keys_of(arrivals, {"trace"})
        if rate := workload.rate:
            keys |= {"share of the mix": f"{rate:.1%}"} if as_share else {"rate": f"{rate:,.6g}/s"}
        self.given |= {Fact(_WORKLOAD_TOPICS.get(k, "traffic"), k, name): text for k, text in keys.items()}
        if slo:
            self.given[Fact("slo", "SLO", name)] = ", ".join([*map(str, slo.bounds), slo.errors_label])
        if arrivals.trace:
            # Beyond this, what counts as the traffic is the trace as it was played.
            self.given[Fact("traffic", "process", name)] = "a trace"
            self.given[Fact("settings", "trace", name)] = _text(_set_in(arrivals.trace, {"factor", "speed"}))

    def add_traces(self, traffic: Mapping[str, TrafficSummary], mix_rps: float | None = None) -> None:
        for name, played in traffic.items():
            if not played.trace:
                continue
            if mix_rps:
                peak = f"{played.peak_rps / played.mean_rps:.1f}" if played.mean_rps else "0"
                text = f"{played.mean_rps / mix_rps:.1%} of the mix, with a peak of {peak} times its mean"
            else:
                text = f"mean {number(played.mean_rps, '/s')}, peak {number(played.peak_rps, '/s')}"
                text += f", for {duration(played.trace.span_s / played.trace.speed)}"
            self.recorded[Fact("traffic", "trace", name)] = text

    def add_layout(self, layout: Layout, name: str | None = None) -> None:
        self.given[Fact("layout", "", layout=name)] = layout_notation(layout, settings=True)
        for key in ("neighbour", "mps_threads", "weight"):
            if texts := [text for spec in layout.specs if (text := keys_of(spec).get(key))]:
                self.given[Fact("layout", key, layout=name)] = "; ".join(texts)

    def add_servers(self, endpoints: Iterable[EndpointInfo]) -> None:
        servers = [keys_of(endpoint) for endpoint in endpoints]
        for key in _SERVER_KEYS:
            if texts := sorted({server[key] for server in servers if key in server}):
                self.recorded[Fact("servers", key.replace("_", " "))] = "; ".join(texts)

    def add_machine(self, manifest: Manifest) -> None:
        self.recorded |= {Fact("versions", name): version for name, version in manifest.versions.items()}
        self.recorded |= {Fact("host", key): _text(value) for key, value in manifest.hardware.items()}

    def add_hashes(self, fact: Fact, hashes: Iterable[str]) -> None:
        if shown := sorted(each[:12] for each in hashes):
            self.recorded[fact] = ", ".join(shown)


def diff_of(
    kind: Kind,
    before: Side,
    after: Side,
    tolerance: float,
    changes: list[Change],
    obstacles: Iterable[str],
    notes: Iterable[str] = (),
) -> Diff:
    differences = _differences(before, after)
    # A run's latencies do not depend on its SLOs.
    deciding: list[Topic] = ["traffic"] if kind == "run" else ["traffic", "slo", "sizing"]
    unlike = [each for each in differences if each.topic in deciding]
    obstacles, notes = [*_unlike(unlike), *obstacles], list(notes)
    if before.origin != after.origin:
        comparable = kind == "plan" or before.origin.kind == after.origin.kind
        (notes if comparable else obstacles).append(f"A is {before.origin}, and B is {after.origin}.")
    if not (changes or obstacles):
        obstacles.append("The two have no figure in common.")
    return Diff(
        kind=kind,
        before=str(before.folder),
        after=str(after.folder),
        before_origin=before.origin,
        after_origin=after.origin,
        before_command=list(before.command),
        after_command=list(after.command),
        tolerance=tolerance,
        differences=differences,
        changes=changes,
        obstacles=obstacles,
        warnings=[*obstacles, *notes],
        scenario=after.scenario,
        layouts=after.layouts,
    )


def keys_of(section: BaseModel, without: Iterable[str] = ()) -> dict[str, str]:
    """Each key that has a value, defaults included."""
    values = section.model_dump(mode="json", exclude=set(without)) | _set_in(section, without)
    return {key: text for key, value in values.items() if (text := _text(value, key))}


def _differences(before: Side, after: Side) -> list[Difference]:
    old, new = before.given, after.given
    known = [fact for fact in before.recorded if fact in after.recorded]
    facts = [*(old | new), *known]
    old, new = old | before.recorded, new | after.recorded
    # One row says that a workload or a layout is gone, and not one for each of its keys.
    lone = {f[2:] for f in facts if not f.subject and any(f[2:]) and (f in old) != (f in new)}
    return [
        Difference(**fact._asdict(), before=old.get(fact), after=new.get(fact))
        for fact in sorted(facts, key=lambda fact: list(TOPICS).index(fact.topic))
        if old.get(fact) != new.get(fact) and not (fact.subject and fact[2:] in lone)
    ]


def _unlike(differences: Sequence[Difference]) -> Iterator[str]:
    if not differences:
        return
    topics = list(dict.fromkeys(each.topic for each in differences))
    verb = "differs" if topics == ["traffic"] else "differ"
    named = [each.sentence for each in differences[:3]] + ["and more"] * (len(differences) > 3)
    yield (
        f"The {listing([TOPICS[topic] for topic in topics])} {verb}: {'; '.join(named)}. That alone changes "
        "the result, so make the baseline again as B was made."
    )


def _set_in(section: BaseModel, without: Iterable[str]) -> dict[str, Any]:
    return dict(section.model_dump(mode="json", exclude=set(without), exclude_defaults=True))


def _text(value: object, key: str = "") -> str:
    match value:
        case {"choice": choice, **others} if not others:
            return _text(choice)
        case dict():
            return ", ".join(f"{k} {text}" for k, item in value.items() if (text := _text(item, k)))
        case list():
            return "; ".join(_text(item, key) for item in value)
        case str() if key in _PATH_KEYS and Path(value).is_absolute():
            return Path(value).name
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.6g}"
    return "" if value is None else str(value)
