"""From flags and a scenario to what a sweep runs on, before anything is started or changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from migload.common.errors import BadInput, CannotMeasure, did_you_mean
from migload.common.files import cache_path
from migload.common.progress import note, warn_unused
from migload.common.wording import listing
from migload.gpu.choice import choose
from migload.gpu.devices import mig_devices, mig_enabled, mig_mode
from migload.gpu.given import GivenSlice, given_on
from migload.gpu.limits import check_setting, power_range
from migload.gpu.mig import detect_type, type_name
from migload.gpu.notation import WHOLE_GPU, cpu_cores, parse_slices
from migload.gpu.nvml import Gpu, session, why_no_gpu
from migload.models.entries import has_versions
from migload.models.fingerprint import REQUEST_KEYS, require_one_request
from migload.models.specs import spec_from_flags
from migload.profiles.curves import Profile
from migload.profiles.rows import CPU, slice_name
from migload.scenario.files import build_scenario, load_scenario, scenario_content
from migload.scenario.schema import Scenario
from migload.scenario.sources import BUILTINS, default_name
from migload.studies.profile.reserved_slice import LAYOUT
from migload.studies.profile.sweep import ProfilePoint, ProfileSweep, with_own_limit

# Triton sends a full batch at once, and holds a part of one this long for the rest of it.
_FILL_DELAY = "1s"
_KEPT_KEYS = ("seed", "model_repository", "models", "devices", "server", "power", "transport", "metadata")
_KEPT_WORKLOAD_KEYS = ("model", "version", "inputs", "data", "column", "processor", "pad", "payloads")
_BLACK_BOX_KEYS = (*_KEPT_WORKLOAD_KEYS, *REQUEST_KEYS)
_TEXT_KEYS = ("model", "api", "body", "ignore_eos")


class Survey(NamedTuple):
    slices: list[tuple[str, str]]
    """Each with its type of GPU."""
    changes: Sequence[str] = ()
    """What the sweep does to the GPU, for which it needs consent."""


def scenario_from_flags(
    file: Path | None, models: Sequence[str], inputs: list[str], *, emulated: bool
) -> Scenario:
    """A model is one that the scenario or the repository has, or else a source as `migload export` takes."""
    if not file and not models:
        raise BadInput("Say what to profile: give a scenario file, or --model resnet18.")
    content = scenario_content(load_scenario(file)) if file else {"workloads": []}
    if not models and not inputs:
        return build_scenario(content)
    repository = Path(content.get("model_repository", "model_repository"))
    known = {*content.get("models", {}), *(workload["model"] for workload in content["workloads"])}
    stored = [name for name in models if name not in known and has_versions(repository / name)]
    sources = [] if emulated else [name for name in models if name not in known and name not in stored]
    if inputs and len(sources) != 1:
        raise BadInput("--input describes the inputs of one source. Give it with one --model module:factory.")
    names = {source: default_name(source) for source in sources}
    if len(set(names.values())) < len(names) or known & {*names.values()} - {*names}:
        raise BadInput(
            "Two of these models would have the same name. Name them under 'models' in a scenario."
        )
    for source, name in names.items():
        if known and source.lower() not in BUILTINS and not set(source) & set(":/."):
            raise BadInput(f"{file} has no model '{source}'.{did_you_mean(source, [*known, *BUILTINS])}")
        spec = spec_from_flags(source, inputs, None, fp16=False, pretrained=False)
        content.setdefault("models", {})[name] = spec.model_dump(mode="json")
    if not file and not stored:
        content["model_repository"] = str(cache_path("profiled-models", grows=True))
    return _with_models(content, list(dict.fromkeys(names.get(model, model) for model in models)))


def _with_models(content: dict[str, Any], names: list[str]) -> Scenario:
    """Of the layouts, only the slices matter, and they need not serve these models."""
    # Each point sets its own load, so a chain's steps are profiled apart.
    given = [
        w | {"after": None, "share": "100%", "slo": None, "rate": 1} if w.get("after") else w
        for w in content["workloads"]
    ]
    workloads = [
        w for name in names for w in [w for w in given if w["model"] == name] or [{"model": name, "rate": 1}]
    ]
    for layout in content.get("layouts", {}).values():
        for spec in (spec for gpu in layout.get("gpus", ()) for spec in gpu["slices"]):
            spec.pop("models", None)
            spec.pop("workloads", None)
    return build_scenario(content | {"workloads": workloads, "endpoints": []}, source="flags")


def point_scenario(scenario: Scenario, point: ProfilePoint, duration_s: float) -> Scenario:
    """The scenario of one point: its model alone on its slice, with no SLO."""
    content = scenario_content(scenario)
    own = next(workload for workload in content["workloads"] if workload["model"] == point.model)
    spec: dict[str, Any] = {"slice": point.place.slice}
    keys: Sequence[str]
    if not (server := scenario.own_servers.get(point.model)):
        keys, own = (*_KEPT_WORKLOAD_KEYS, "length"), own | {"length": point.length}
        spec |= {"max_batch": point.batch, "instances": point.instances, "queue_delay": _FILL_DELAY}
    elif server.takes_text:
        keys = _TEXT_KEYS
        spec["max_batch"] = server.max_batch and point.batch
    else:
        keys = _BLACK_BOX_KEYS
    workload = {key: own[key] for key in keys if key in own} | {"rate": 1}
    gpu: dict[str, Any] = {"slices": [spec]}
    gpu["power_limit"], gpu["clock"] = point.place.setting
    kept = {key: content[key] for key in _KEPT_KEYS if key in content}
    return build_scenario(kept | {"duration": duration_s, "workloads": [workload], "layouts": {LAYOUT: gpu}})


def survey(scenario: Scenario, sweep: ProfileSweep, emulate: Path | None, gpu_type: str | None) -> Survey:
    """The slices by their full names. Those that the GPU lacks, and settings that it refuses, raise."""
    _check_servers(scenario, sweep)
    if emulate and "training" in sweep.tasks:
        raise BadInput("--emulate stands in for a server, and training uses none. Remove one of them.")
    asked = [name for text in sweep.slices for _, name in parse_slices(text)]
    specs = (spec for layout in scenario.layouts.values() for spec in layout.specs)
    names = asked or [spec.slice for spec in specs]
    on_cpu = [(CPU, name) for name in names if cpu_cores(name)]
    others = [name for name in names if not cpu_cores(name)]
    if emulate:
        found = _emulated(Profile.load(emulate), gpu_type, others) if others or not names else Survey([])
    elif gpu_type:
        raise BadInput("--gpu-type chooses among the GPUs of an --emulate profile. Remove it.")
    elif on_cpu and not others:
        found = Survey([])
    elif not (reason := why_no_gpu()):
        with session():
            choice = choose(scenario.devices)[0]
            if given := given_on(choice):
                found = _on_given(given, others if asked else [], sweep)
            else:
                found = _on_gpu(choice.gpu, others, sweep)
    elif others or scenario.devices:
        raise CannotMeasure(
            f"{others[0] if others else 'devices'} needs a GPU. {reason} Without one, use --slices 1cpu, "
            "or rehearse the sweep with --emulate PROFILE."
        )
    else:
        found = Survey([(CPU, "1cpu")])
    if sweep.settings and all(kind == CPU for kind, _ in found.slices):
        raise BadInput("CPU slices have no power settings. Remove --power-limits and --clocks.")
    return found._replace(slices=list(dict.fromkeys(found.slices + on_cpu)))


def _check_servers(scenario: Scenario, sweep: ProfileSweep) -> None:
    owns = {name: own for name, own in scenario.own_servers.items() if name in scenario.model_names}
    for workload in (w for w in scenario.workloads if w.api and w.model not in owns):
        raise BadInput(
            f"A sweep starts its servers itself, so give '{workload.model}' a 'command' or an 'image' under "
            "'models'. For a server that runs already, give a few runs of it to `migload profile fit`."
        )
    for name in (name for name, own in owns.items() if not own.takes_text):
        require_one_request(scenario, name)
    if owns and len(owns) == len(scenario.model_names):
        given = {"--length": sweep.lengths, "--instances": set(sweep.instances) != {1}}
        warn_unused(given, "a model's own server gets its workloads' requests, as its command starts it")
        if sweep.batches and with_own_limit(scenario) >= owns.keys():
            warn_unused({"--batch": True}, 'no command has "{max_batch}" in it')


def _emulated(profile: Profile, gpu_type: str | None, names: list[str]) -> Survey:
    kind = CPU if profile.gpu_types == [CPU] and not names else profile.choose_type(gpu_type)
    names = names or [site.slice for site in profile.sites if site.hardware.gpu_type == kind]
    return Survey([(kind, slice_name(kind, name)) for name in names])


def _on_given(given: list[GivenSlice], asked: list[str], sweep: ProfileSweep) -> Survey:
    kind, own = given[0].gpu_type, list(dict.fromkeys(entry.name for entry in given))
    limit = f"This job has {listing(own)}, and cannot change its GPU"
    if sweep.settings:
        raise CannotMeasure(f"{limit}. Remove --power-limits and --clocks, or run as root on all of it.")
    way_on = "in jobs that have them, and join the profiles with `migload profile merge`. Or run as root."
    # A bare 1g is whichever 1g is here.
    names = [next((n for n in own if name in (n, n.partition(".")[0])), name) for name in asked] or own
    if missing := [name for name in names if name not in own]:
        raise CannotMeasure(f"{limit} to {listing(missing)}. Profile other slices {way_on}")
    if not asked:
        note(f"{limit}. Profile other slices {way_on}")
    return Survey([(kind, name) for name in names])


def _on_gpu(gpu: Gpu, names: list[str], sweep: ProfileSweep) -> Survey:
    known = detect_type(gpu) if mig_mode(gpu) else None
    if not names:
        sizes = dict.fromkeys(profile.compute_slices for profile in known.plain_profiles) if known else {}
        names = [f"{size}g" for size in sizes] or [WHOLE_GPU]
    if not known and (short := [name for name in names if name != WHOLE_GPU]):
        if not mig_mode(gpu):
            raise BadInput(f"{gpu} has no MIG, so it has no {short[0]}. Use --slices {WHOLE_GPU}.")
        if any("gb" not in name for name in short):
            raise BadInput(f"The catalogue does not know {gpu}. Name its slices in full, like 1g.10gb.")
    names = list(dict.fromkeys(known.profile(n).name if known and n != WHOLE_GPU else n for n in names))
    for setting in sweep.settings:
        check_setting(gpu, power_range(gpu), setting)
    present = {device.name for device in mig_devices(gpu)} if mig_enabled(gpu) else {WHOLE_GPU}
    changes = []
    if missing := [name for name in names if name not in present]:
        old = f", in place of its {', '.join(sorted(present))}" if present - {WHOLE_GPU} else ""
        changes.append(f"  - cut it to each of these in turn{old}: {', '.join(missing)}")
    if sweep.settings:
        changes.append(f"  - run each slice at {' and at '.join(map(str, sweep.settings))}")
    lines = [f"On {gpu}, migload will:", *changes, "It puts the GPU back at the end."] if changes else []
    return Survey([(type_name(gpu), name) for name in names], lines)
