"""Node pools on GKE, EKS and AKS, whose GPUs are all cut alike when a pool is made."""

from collections.abc import Sequence
from typing import NamedTuple

from migload.common.errors import BadInput
from migload.common.wording import listing, plural
from migload.gpu.catalogue import GPU_TYPES
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.gpu_operator import MIG_LABEL, add_operator_config, config_name
from migload.serving.deploy.replicas import POOL_LABEL, pool_name
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Host, HostGpu, Topology


def _sizes(pattern: str, *counts: int) -> dict[int, str]:
    return {count: pattern.format(count) for count in counts}


# By cloud and type of GPU, the machine for each number of GPUs.
_MACHINES = {
    "gke": {
        "a100-40gb": _sizes("a2-highgpu-{}g", 1, 2, 4, 8) | {16: "a2-megagpu-16g"},
        "a100-80gb": _sizes("a2-ultragpu-{}g", 1, 2, 4, 8),
        "h100-80gb": {8: "a3-highgpu-8g"},
        "h200": {8: "a3-ultragpu-8g"},
        "b200": {8: "a4-highgpu-8g"},
        "rtx-pro-6000": {n: f"g4-standard-{48 * n}" for n in (1, 2, 4, 8)},
    },
    "eks": {
        "a100-40gb": {8: "p4d.24xlarge"},
        "a100-80gb": {8: "p4de.24xlarge"},
        "h100-80gb": {1: "p5.4xlarge", 8: "p5.48xlarge"},
        "h200": {8: "p5en.48xlarge"},
        "b200": {8: "p6-b200.48xlarge"},
    },
    "aks": {
        "a100-40gb": {8: "Standard_ND96asr_v4"},
        "a100-80gb": {n: f"Standard_NC{24 * n}ads_A100_v4" for n in (1, 2, 4)}
        | {8: "Standard_ND96amsr_A100_v4"},
        "h100-80gb": {8: "Standard_ND96isr_H100_v5"},
        "h100-nvl": {1: "Standard_NC40ads_H100_v5", 2: "Standard_NC80adis_H100_v5"},
        "h200": {8: "Standard_ND96isr_H200_v5"},
    },
}
_GKE_ACCELERATORS = {"a100-40gb": "nvidia-tesla-a100", "h200": "nvidia-h200-141gb"}


class NodePool(NamedTuple):
    gpu: HostGpu
    """What each of its GPUs is like."""
    gpus_per_node: int
    machine: str
    hosts: list[Host]


def pool_filling(gpu: HostGpu) -> tuple[str, ...]:
    """A pool of one size of slice has as many as fit, used or not."""
    if len(set(gpu.cut)) != 1:
        return ()
    return gpu.cut[:1] * (GPU_TYPES[gpu.type].profile(gpu.cut[0]).max_count - len(gpu.cut))


def node_pools(topology: Topology, settings: Settings) -> dict[str, NodePool]:
    """By name. A layout that they cannot hold is refused."""
    cloud, alike = str(settings.managed), dict[str, list[Host]]()
    if not topology.hosts:
        raise BadInput("--managed makes pools of GPU nodes, and the layout has CPU slices. Leave it out.")
    for host in topology.hosts:
        for gpu in host.gpus:
            _check_gpu(gpu, cloud, settings)
        if len({pool_name(gpu) for gpu in host.gpus}) > 1:
            raise BadInput(
                f"{cloud.upper()} cuts every GPU of a node pool alike, and those of node {host.node} differ. "
                "Plan with --uniform."
            )
        alike.setdefault(pool_name(host.gpus[0]), []).append(host)
    pools = {}
    for name, hosts in alike.items():
        gpu, needed = hosts[0].gpus[0], max(len(host.gpus) for host in hosts)
        machines = _MACHINES[cloud][gpu.type]
        if needed > max(machines):
            raise BadInput(
                f"{cloud.upper()} has no machine with {needed} of the GPU {gpu.type}. "
                f"Plan with --gpus-per-node {max(machines)}."
            )
        size = min(size for size in machines if size >= needed)
        pools[name] = NodePool(gpu, size, machines[size], hosts)
    return pools


def _check_gpu(gpu: HostGpu, cloud: str, settings: Settings) -> None:
    title = cloud.upper()
    if gpu.type not in _MACHINES[cloud]:
        raise BadInput(
            f"migload knows no {title} machine with the GPU {gpu.type or 'of this layout'}. "
            f"Plan for one of {listing(list(_MACHINES[cloud]), 9)}."
        )
    if any(gpu.layout.spec.power):
        raise BadInput(f"A node pool on {title} cannot keep a power limit or clock. Plan without them.")
    if not gpu.cut or cloud == "eks":
        return
    if len(set(gpu.cut)) > 1:
        raise BadInput(
            f"{title} cuts a GPU into slices of one size. Plan with --uniform and no --mixed-sizes."
        )
    kind = GPU_TYPES[gpu.type]
    profile = kind.profile(gpu.cut[0])
    doubled = profile != kind.profile(f"{profile.compute_slices}g")
    if profile.variant or (doubled and (cloud == "aks" or gpu.type.startswith("a100"))):
        raise BadInput(
            f"{title} has no pool of {profile.name} slices. Plan from a profile without that slice."
        )
    if cloud == "gke" and settings.dra:
        raise BadInput("GKE's device plugin cuts a pool's GPUs, and DRA replaces it. Remove --dra.")


def add_pools(bundle: Bundle, topology: Topology, settings: Settings) -> None:
    pools = node_pools(topology, settings)
    try:
        earlier = node_pools(settings.before, settings) if settings.before else {}
    except BadInput as refusal:
        raise BadInput("The fleet that the plan starts from fits no such pools. Add --fresh.") from refusal
    for name, pool in pools.items():
        paid, used = pool.gpus_per_node * len(pool.hosts), sum(len(host.gpus) for host in pool.hosts)
        if paid > used:
            bundle.warnings.append(
                f"The pool {name} has {plural(paid, 'GPU')} in {pool.machine} machines, and the layout uses "
                f"{used}. To use them all, plan with --gpus-per-node {pool.gpus_per_node}."
            )
        if name in earlier and earlier[name].machine != pool.machine:
            raise BadInput(
                f"The pool {name} has {earlier[name].machine} machines, and the layout needs {pool.machine}. "
                f"Plan with --gpus-per-node {earlier[name].gpus_per_node}."
            )
    if settings.managed == "eks":
        both = (*earlier.values(), *pools.values())
        add_operator_config(bundle, [pool.hosts[0] for pool in both], settings)
    new = {name: pool for name, pool in pools.items() if name not in earlier}
    commands = [_create(name, pool, settings) for name, pool in new.items()]
    commands += [
        _resize(name, len(pools[name].hosts), settings)
        for name, pool in earlier.items()
        if name in pools and len(pools[name].hosts) > len(pool.hosts)
    ]
    where = {"gke": ", in $LOCATION, with nodes in $ZONE", "eks": "", "aks": ", in the resource group $GROUP"}
    if commands:
        bundle.add_step(
            f"Make the node pools of the cluster $CLUSTER{where[str(settings.managed)]}.", *commands
        )
    if settings.managed == "aks" and not settings.dra:
        bundle.add_step(
            "Install NVIDIA's device plugin, unless the cluster has it.",
            "helm upgrade --install nvdp nvidia-device-plugin --namespace nvidia-device-plugin "
            "--create-namespace --repo https://nvidia.github.io/k8s-device-plugin "
            f"--set migStrategy={settings.mig_strategy} --set gfd.enabled=true",
        )


def shrinking(before: Topology, topology: Topology, settings: Settings) -> list[str]:
    """The commands that remove the nodes which only `before` needs."""
    pools = node_pools(topology, settings)
    left = {name: len(pool.hosts) for name, pool in pools.items()}
    return [
        _resize(name, left.get(name, 0), settings)
        for name, pool in node_pools(before, settings).items()
        if left.get(name, 0) < len(pool.hosts)
    ]


def _create(name: str, pool: NodePool, settings: Settings) -> str:
    gpu, nodes = pool.gpu, len(pool.hosts)
    labels = [f"{key}={value}" for key, value in (settings.node_labels | {POOL_LABEL: name}).items()]
    words: Sequence[str]
    if settings.managed == "gke":
        kind = _GKE_ACCELERATORS.get(gpu.type, f"nvidia-{gpu.type}")
        cut = f",gpu-partition-size={gpu.cut[0]}" if gpu.cut else ""
        labels += [
            "gke-no-default-nvidia-gpu-device-plugin=true",
            "nvidia.com/gpu.present=true",
        ] * settings.dra
        driver = "disabled" if settings.dra else "latest"
        words = (
            f'gcloud container node-pools create {name} --cluster "$CLUSTER" --location "$LOCATION"',
            f'--node-locations "$ZONE" --machine-type {pool.machine} --num-nodes {nodes}',
            f"--accelerator type={kind},count={pool.gpus_per_node}{cut},gpu-driver-version={driver}",
            f"--node-labels {','.join(labels)}",
        )
    elif settings.managed == "eks":
        labels.append(f"{MIG_LABEL}={config_name(pool.hosts[0], settings)}")
        words = (
            f'eksctl create nodegroup --cluster "$CLUSTER" --name {name} --node-type {pool.machine}',
            f"--nodes {nodes} --node-ami-family AmazonLinux2023 --install-nvidia-plugin=false",
            f"--node-volume-size 200 --node-labels {','.join(labels)}",
        )
    else:
        words = (
            f'az aks nodepool add --resource-group "$GROUP" --cluster-name "$CLUSTER" --name {name}',
            # A node of eight GPUs holds up to 56 servers, and some of AKS's networks allow 30 pods.
            f"--node-vm-size {pool.machine} --node-count {nodes} --max-pods 110 --labels {' '.join(labels)}",
            *(f"--gpu-instance-profile MIG{profile.partition('.')[0]}" for profile in gpu.cut[:1]),
        )
    return " ".join(words)


def _resize(name: str, nodes: int, settings: Settings) -> str:
    return {
        "gke": f'gcloud container clusters resize "$CLUSTER" --location "$LOCATION" --node-pool {name} '
        f"--num-nodes {nodes}",
        "eks": f'eksctl scale nodegroup --cluster "$CLUSTER" --name {name} --nodes {nodes} '
        f"--nodes-min {nodes} --nodes-max {max(1, nodes)}",
        "aks": f'az aks nodepool scale --resource-group "$GROUP" --cluster-name "$CLUSTER" --name {name} '
        f"--node-count {nodes}",
    }[str(settings.managed)]
