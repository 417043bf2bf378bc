"""The scenario that the flags of a run stand for."""

from collections.abc import Callable
from typing import Any

from migload.common import progress
from migload.common.errors import BadInput, did_you_mean
from migload.common.text import comma_list
from migload.common.wording import listing
from migload.run.flags import RunFlags
from migload.scenario.chains import steps_to
from migload.scenario.files import build_scenario, load_scenario
from migload.scenario.overrides import content_to_edit, override
from migload.scenario.schema import Scenario
from migload.scenario.slo import END_TO_END


def flagged_scenario(flags: RunFlags, default: Callable[[], Scenario]) -> Scenario:
    """`default` is for flags that name neither a file nor a model."""
    if flags.scenario:
        scenario = load_scenario(flags.scenario)
    elif flags.model:
        if not (flags.rate or flags.concurrency):
            raise BadInput("--model needs a load. Add --rate 100, in requests a second, or --concurrency 4.")
        scenario = build_scenario({"workloads": [{"model": flags.model, **_load(flags)}]}, source="flags")
    elif flags.host:
        raise BadInput(f"Say what to send to {flags.host}: add --model NAME --rate 100, or --scenario FILE.")
    else:
        scenario = default()
    return override(
        _with_workload_flags(flags, scenario),
        host=flags.host,
        devices=flags.devices,
        duration=flags.duration,
        warmup=flags.warmup,
        rate_scale=flags.rate_scale,
        transport=flags.transport,
        seed=flags.seed,
    )


def _with_workload_flags(flags: RunFlags, scenario: Scenario) -> Scenario:
    if not (flags.model or _load(flags) or flags.slo or flags.shape or _requests(flags)):
        return scenario
    content = content_to_edit(scenario)
    chosen = {w.name: w for w in scenario.workloads if flags.model in (None, w.model, w.name)}
    if not chosen:
        hint = did_you_mean(flags.model or "", scenario.model_names)
        raise BadInput(f"The scenario has no workload for '{flags.model}'.{hint}")
    kept = {step.name for last in chosen.values() for step in steps_to(scenario.workloads, last)}
    content["workloads"] = [workload for workload in content["workloads"] if workload["name"] in kept]
    _keep_in_lists(content, kept)
    if earlier := [f"'{name}'" for name in sorted(kept - chosen.keys())]:
        progress.note(
            f"Notice: '{flags.model}' is a later step of a chain, so the run includes {listing(earlier)}."
        )
    chained = any(workload.after for workload in chosen.values())
    for workload in content["workloads"]:
        if not workload.get("after"):
            workload |= _load(flags)
        if workload["name"] not in chosen:
            continue
        workload |= _requests(flags)
        if flags.slo:
            workload["slo"] = (
                _of_first_step(flags.slo) if chained and not workload.get("after") else flags.slo
            )
        for name, shape in _shapes(flags.shape or "").items():
            workload.setdefault("inputs", {}).setdefault(name, {})["shape"] = shape
    return build_scenario(content, source="flags")


def _keep_in_lists(content: dict[str, Any], kept: set[str]) -> None:
    """The stored scenario can be run again only if its servers name no workload that was left out."""
    gpus = (gpu for layout in content.get("layouts", {}).values() for gpu in layout.get("gpus", ()))
    for server in (*content.get("endpoints", ()), *(spec for gpu in gpus for spec in gpu["slices"])):
        if "workloads" in server:
            server["workloads"] = [name for name in server["workloads"] if name in kept]


def _load(flags: RunFlags) -> dict[str, Any]:
    """The keys that replace a workload's load."""
    if flags.rate and flags.concurrency:
        raise BadInput("--rate and --concurrency both set the load. Keep one.")
    if flags.concurrency and not flags.concurrency.strip().isdecimal():
        raise BadInput(
            f"--concurrency takes one number, and not '{flags.concurrency}'. For latency against load, "
            "use `migload capacity --rates 100:500:100`."
        )
    keys = {"rate": flags.rate, "rate_per_user": None, "concurrency": flags.concurrency}
    return keys if flags.rate or flags.concurrency else {}


def _requests(flags: RunFlags) -> dict[str, Any]:
    """The keys that say what a workload's requests hold."""
    keys: dict[str, Any] = {"batch": flags.batch} if flags.batch else {}
    if flags.input_data == "zero":
        raise BadInput("For inputs of zeros, give each `value: 0` under 'inputs' in a scenario file.")
    if flags.input_data == "random":
        return keys | {"data": [], "column": [], "check": None, "processor": None}
    return keys | ({"data": [flags.input_data]} if flags.input_data else {})


def _of_first_step(slo: str) -> str | None:
    return ",".join(term for term in comma_list(slo) if not term.startswith(END_TO_END)) or None


def _shapes(text: str) -> dict[str, list[int]]:
    shapes = {}
    for entry in text.split():
        name, _, sizes = entry.rpartition(":")
        if not name or not all(size.isdigit() for size in sizes.split(",")):
            raise BadInput(f"--shape takes an input and its sizes, like image:3,224,224, and not '{entry}'.")
        shapes[name] = [int(size) for size in sizes.split(",")]
    return shapes
