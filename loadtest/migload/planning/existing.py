"""The fleet that `--from` names: an earlier plan, or a written layout."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from migload.common.errors import BadInput, prefixed
from migload.common.wording import listing, plural
from migload.gpu.catalogue import type_name
from migload.gpu.notation import cpu_cores
from migload.planning.format.existing import ExistingFleet, ExistingGpu, ExistingSlice
from migload.planning.format.rules import Rules
from migload.planning.plan import Plan, read_plan
from migload.profiles.curves import Profile
from migload.profiles.rows import CPU
from migload.scenario.files import load_scenario
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.serving.layout import Slice, cpu_slices, gpu_layouts, planned_slices
from migload.simulation.slices import default_type

Source = str | os.PathLike[str] | Plan


def starting_from(
    source: Source, rules: Rules, scenario: Scenario, profile: Profile, gpu_types: Sequence[str]
) -> Rules:
    """`rules` with that fleet, and with the size of its nodes or hosts where they give none."""
    with prefixed("--from"):
        fleet = _read(source, scenario, profile, gpu_types[0] if len(gpu_types) == 1 else None)
        nodes = Counter(gpu.node for gpu in fleet.gpus if gpu.node is not None)
        per_node = rules.gpus_per_node or max(nodes.values(), default=None)
        cores = rules.cores or fleet.cores
        sizes = (("--gpus-per-node", per_node, fleet.gpus_per_node), ("--cores", cores, fleet.cores))
        for flag, now, then in sizes:
            if then and now != then:
                raise BadInput(f"That plan has {flag} {then}, and this one has {now}. Remove the flag.")
        if per_node and not nodes:
            _fill_nodes(fleet.gpus, per_node)
        _check_sizes(fleet.gpus, per_node, cores)
    return rules.model_copy(update={"existing": fleet, "gpus_per_node": per_node, "cores": cores})


def _read(source: Source, scenario: Scenario, profile: Profile, gpu_type: str | None) -> ExistingFleet:
    if isinstance(source, Plan):
        return _of_plan(source, "an earlier plan")
    name, path = os.fspath(source), Path(source)
    there = bool(name) and os.access(path, os.F_OK)
    if source in scenario.layouts and there:
        raise BadInput(f"'{name}' is both a layout and a path. Write ./{name} for the path, or rename one.")
    if source in scenario.layouts:
        return _of_layout(scenario, name, profile, gpu_type)
    if not there:
        layouts = f" ({listing(list(scenario.layouts))})" * bool(scenario.layouts)
        raise BadInput(
            f"There is no '{name}'. Give a plan's folder, a scenario with one layout, or the name of a "
            f"layout in this scenario{layouts}."
        )
    if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
        return _of_plan(read_plan(path), name)
    if len((other := load_scenario(path)).layouts) != 1:
        raise BadInput(f"{name} has {plural(len(other.layouts), 'layout')}. Give a scenario with one.")
    return _of_layout(other, next(iter(other.layouts)), profile, gpu_type).model_copy(update={"name": name})


def _of_plan(plan: Plan, name: str) -> ExistingFleet:
    if not plan.gpus or not all(gpu.slices for gpu in plan.gpus):
        raise BadInput(f"{name} lacks GPUs or their slices. Restore the file as migload wrote it.")
    gpus = [
        ExistingGpu(
            **gpu.model_dump(include={"type", "power_limit_w", "clock_mhz", "node"}),
            slices=[
                ExistingSlice(
                    slice=entry.slice,
                    start=entry.start,
                    models=[entry.model],
                    workloads=plan.pools[entry.pool].workloads if entry.pool in plan.pools else None,
                    keys=entry.slice_keys,
                )
                for entry in gpu.slices
            ],
        )
        for gpu in plan.gpus
    ]
    return ExistingFleet(
        name=name,
        gpus=gpus,
        loss=plan.rules.loss,
        fresh_gpu_count=plan.changes and plan.changes.fresh_gpu_count,
        **plan.rules.model_dump(include={"gpus_per_node", "cores", "headroom", "uniform"}),
    )


def _of_layout(scenario: Scenario, name: str, profile: Profile, gpu_type: str | None) -> ExistingFleet:
    def entry(where: Slice) -> ExistingSlice:
        spec = where.spec
        if spec.servers > 1 or spec.neighbour or spec.sharing:
            raise BadInput(
                f"A {where.name} slice of '{name}' is shared by several processes, and a plan has one server "
                "on each slice. Remove 'servers', 'sharing' and 'neighbour', or plan without --from."
            )
        return ExistingSlice(
            slice=where.name,
            start=where.start,
            models=scenario.models_on(spec),
            workloads=spec.workloads and list(spec.workloads),
            keys=spec.model_dump(
                mode="json", include={"max_batch", "instances", "queue_delay"}, exclude_none=True
            ),
        )

    layout = scenario.layouts[name]
    gpus = [
        ExistingGpu(type=kind, power_limit_w=limit, clock_mhz=clock, slices=list(map(entry, slices)))
        for kind, (limit, clock), slices in _each_gpu(
            layout, scenario, default_type(layout, profile, gpu_type)
        )
    ]
    for gpu, node in zip(gpus, (g.node for g in layout.gpus for _ in range(g.count)), strict=False):
        gpu.node = node
    return ExistingFleet(name=f"the layout '{name}'", gpus=gpus, loss=layout.survive)


def _each_gpu(
    layout: Layout, scenario: Scenario, gpu_type: str | None
) -> Iterator[tuple[str, tuple[float | None, int | None], list[Slice]]]:
    if layout.on_cpu:
        for group in layout.gpus:
            host = cpu_slices(Layout(gpus=(group.model_copy(update={"count": 1, "node": None}),)))
            yield from [(CPU, (None, None), host)] * group.count
        return
    for each in gpu_layouts(layout, scenario.devices, gpu_type)[0]:
        yield type_name(each.spec.type or gpu_type or ""), each.spec.power, planned_slices(each, "existing")


def _fill_nodes(gpus: Sequence[ExistingGpu], size: int) -> None:
    """In order, with nodes of its own for each type, as a deployment has them."""
    first = 0
    for kind in dict.fromkeys(gpu.type for gpu in gpus):
        own = [gpu for gpu in gpus if gpu.type == kind]
        for at, gpu in enumerate(own):
            gpu.node = first + at // size
        first += -(-len(own) // size)


def _check_sizes(gpus: Sequence[ExistingGpu], per_node: int | None, cores: int | None) -> None:
    nodes = defaultdict[int | None, list[ExistingGpu]](list)
    for gpu in gpus:
        nodes[gpu.node].append(gpu)
        if cores and (used := sum(cpu_cores(entry.slice) or 0 for entry in gpu.slices)) > cores:
            raise BadInput(f"One of its hosts uses {used} cores, and --cores is {cores}. Raise --cores.")
    for node, own in nodes.items() if per_node else ():
        if len(own) > (per_node or 0):
            raise BadInput(f"Its node {node} has {len(own)} GPUs. Raise --gpus-per-node, or remove it.")
        if len({gpu.hardware for gpu in own}) > 1:
            raise BadInput(
                f"Its node {node} has GPUs of several types or power settings, and a plan's nodes have one. "
                "Write the fleet as a layout, with a 'node' for each GPU."
            )


def dropped_rules(rules: Rules) -> list[str]:
    """Warnings, for what the old fleet was sized for and the new one is not."""
    if not (earlier := rules.existing):
        return []
    dropped = {
        f"--headroom {earlier.headroom:.0%}": earlier.headroom > rules.headroom,
        "--survive-gpu-loss": earlier.loss == "gpu" and not rules.loss,
        "--survive-node-loss": earlier.loss == "node" and rules.loss != "node",
        "--uniform": earlier.uniform and not rules.uniform,
    }
    flags = [flag for flag, gone in dropped.items() if gone]
    return [
        f"The old fleet was planned with {listing(flags)}, and this one is not. Add what you still need."
    ] * bool(flags)
