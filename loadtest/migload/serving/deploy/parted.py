"""A layout as an nvidia-mig-parted config."""

from collections import Counter
from typing import Any

from migload.common.errors import BadInput
from migload.common.files import SCENARIO_FILE
from migload.gpu.catalogue import GPU_TYPES
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Host, HostGpu, Topology, dns_label

PARTED_FILE = "mig-parted.yaml"

# No host has more, and mig-parted passes over an index that a host lacks.
_MOST_GPUS = 16


def parted_config(configs: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    return {"version": "v1", "mig-configs": configs}


def whole_host(host: Host) -> list[dict[str, Any]]:
    """Its GPUs' entries, and MIG off on all others. mig-parted's `assert` fails if a GPU has no entry."""
    others = sorted(set(range(_MOST_GPUS)) - {gpu.index for gpu in host.gpus})
    return entries(host) + [{"devices": others, "mig-enabled": False}] * bool(others)


def entries(host: Host, *, every_gpu: bool = False) -> list[dict[str, Any]]:
    """With `every_gpu`, all the host's GPUs are cut like its first."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for gpu in host.gpus[:1] if every_gpu else host.gpus:
        alike.setdefault(gpu.cut, []).append(gpu.index)
    return [
        {"devices": "all" if every_gpu else indexes, "mig-enabled": bool(names)}
        | ({"mig-devices": dict(Counter(names))} if names else {})
        for names, indexes in alike.items()
    ]


def starved_slices(gpu: HostGpu) -> list[str]:
    """Those that mig-parted and the DRA driver make with fewer SMs than a run and nvidia-smi do.

    They take a slice's first compute profile. In a 1g of double memory, that is the plain 1g's.
    """
    if not gpu.cut:
        return []
    kind = GPU_TYPES[gpu.type]
    plain, *others = (profile for profile in kind.plain_profiles if profile.compute_slices == 1)
    return [p.name for p in others if p.name in gpu.cut and not (p.sm_count and p.sm_count == plain.sm_count)]


def power_commands(host: Host) -> list[str]:
    commands = []
    for gpu in host.gpus:
        if any(gpu.layout.spec.power):
            # Without persistence, the settings end when the driver unloads.
            commands.append(f"sudo nvidia-smi -i {gpu.index} -pm 1")
        if watts := gpu.layout.spec.power_limit_w:
            commands.append(f"sudo nvidia-smi -i {gpu.index} --power-limit={watts:g}")
        if mhz := gpu.layout.spec.clock_mhz:
            commands.append(f"sudo nvidia-smi -i {gpu.index} --lock-gpu-clocks={mhz},{mhz}")
    return commands


def add_partitioning(bundle: Bundle, topology: Topology) -> None:
    stem, several = f"migload-{dns_label(topology.layout)}", len(topology.hosts) > 1
    hosts = {stem + f"-{host.node}" * several: host for host in topology.hosts}
    configs = {name: entries(host) for name, host in hosts.items()}
    configs |= {f"{name}-whole-host": whole_host(host) for name, host in hosts.items()}
    bundle.add_yaml(PARTED_FILE, parted_config(configs))
    bundle.warnings.append(
        "Applying the config destroys the chosen GPUs' MIG instances, and nothing puts them back by itself."
    )
    for name, host in hosts.items():
        gpus = ", ".join(str(gpu.index) for gpu in host.gpus)
        refills = [
            f"sudo nvidia-smi mig -i {gpu.index} -dci && sudo nvidia-smi mig -i {gpu.index} -cci"
            for gpu in host.gpus
            if starved_slices(gpu)
        ]
        bundle.add_step(
            f"Partition GPU {gpus}{f' of host {host.node}' * several}, while idle, and again after a reboot. "
            "The first command saves the present layout. nvidia-smi sets the MIG mode, since mig-parted "
            "would reset every GPU of an A100 or A30 host for it. If it says that the mode is pending, "
            "reboot. "
            + "`-cci` gives each 1g of double memory the SMs that mig-parted leaves out. "
            * bool(refills)
            + f"If all GPUs are yours, use the config `{name}-whole-host`, "
            "which turns MIG off on the others: `nvidia-mig-parted assert` needs an entry for every GPU.",
            "sudo nvidia-mig-parted export > before.yaml",
            *(
                f"sudo nvidia-smi -i {gpu.index} -mig {int(bool(gpu.cut))}"
                for gpu in host.gpus
                if _has_mig(gpu)
            ),
            f"sudo nvidia-mig-parted apply --skip-reset -f {PARTED_FILE} -c {name}",
            *refills,
            *power_commands(host),
        )


def _has_mig(gpu: HostGpu) -> bool:
    """A GPU of no stated type may have it."""
    return gpu.type in GPU_TYPES or not gpu.type


def add_parted(bundle: Bundle, topology: Topology, settings: Settings) -> None:
    if not topology.hosts:
        raise BadInput(
            f"The layout '{topology.layout}' has CPU slices, and mig-parted cuts GPUs. Choose another."
        )
    add_partitioning(bundle, topology)
    if len(topology.hosts) > 1:
        return
    scenario = topology.scenario
    layout = scenario.layouts[topology.layout]
    # mig-parted chooses the placements, so the scenario must accept any.
    gpus = tuple(
        group.model_copy(update={"slices": tuple(s.model_copy(update={"start": None}) for s in group.slices)})
        for group in layout.gpus
    )
    changes = {
        "layouts": {topology.layout: layout.model_copy(update={"gpus": gpus})},
        "devices": tuple(gpu.index for gpu in topology.hosts[0].gpus),
    }
    bundle.add_scenario(scenario.model_copy(update=changes), bundle.relative)
    bundle.add_step("Test it. migload serves on the instances that it finds.", f"migload run {SCENARIO_FILE}")
