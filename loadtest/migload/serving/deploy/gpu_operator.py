"""Nodes that NVIDIA's GPU Operator cuts, and the labels that give each its place in a layout."""

import json
from collections.abc import Sequence
from typing import Any

from migload.common.yaml_files import dump_yaml
from migload.serving.deploy import manifests
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.parted import entries, parted_config, power_commands, whole_host
from migload.serving.deploy.replicas import FLEET_LABEL, NODE_LABEL
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Host, digest

MIG_LABEL = "nvidia.com/mig.config"

_OPERATOR_MAP = "migload-mig-config"
_SCRIPT_FILE = "partition.sh"
_SCRIPT = r"""#!/bin/sh
# partition.sh NODE NUMBER CONFIG [GPU]: cuts a node by a config, and makes it the layout's node NUMBER.
# The MIG manager stops only the operator's pods. So this drains the node, or stops the servers on that GPU.
set -eu
node=${{1:?name a node}} number=$2 config=$3 gpu=${{4-}}
here="--field-selector=spec.nodeName=$node"
present=$(kubectl get node "$node" -o jsonpath='{{.metadata.labels.nvidia\.com/mig\.config}}')
if [ "$present" != "$config" ]; then
  if [ -z "$gpu" ]; then
    kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data
  else
    kubectl cordon "$node"
    manager=$(kubectl -n {operator} get pod "$here" --selector app=nvidia-mig-manager -o name)
    uuid=$(kubectl -n {operator} exec "$manager" -- \
      nvidia-smi -i "$gpu" --query-gpu=uuid --format=csv,noheader)
    servers=$({kubectl} get pod "$here" --selector {component}=server -o name)
    leaving=
    for pod in $servers; do
      # A pod that cannot say may be on it too.
      case $({kubectl} exec "$pod" -- nvidia-smi -L || echo "$uuid") in
        *"$uuid"*) leaving="$leaving $pod" ;;
      esac
    done
    [ -z "$leaving" ] || {kubectl} delete $leaving
  fi
  kubectl label node "$node" --overwrite {mig}="$config" {mig}.state=pending
fi
kubectl wait node "$node" --timeout=20m \
  --for=jsonpath='{{.metadata.labels.nvidia\.com/mig\.config\.state}}'=success
{then}kubectl label node "$node" --overwrite {fleet}={namespace} {place}="$number"
kubectl uncordon "$node"
"""
_RESTART_DRA = """\
# The DRA driver lists a node's slices when it starts.
kubectl get pod --all-namespaces "$here" --no-headers |
  awk '$2 ~ /dra-driver.*kubelet-plugin/ { print $1, $2 }' |
  while read -r namespace pod; do kubectl -n "$namespace" delete pod "$pod"; done
"""


def _config(host: Host, settings: Settings) -> list[dict[str, Any]]:
    alike = settings.mig_strategy == "single" or settings.managed
    return entries(host, every_gpu=True) if alike else whole_host(host)


def config_name(host: Host, settings: Settings) -> str:
    """The MIG manager acts when a node's label changes, so the name changes just when the cut does."""
    return f"migload-{digest(_config(host, settings))}"


def _operator(settings: Settings) -> tuple[str, str]:
    """Its namespace, and its ClusterPolicy."""
    return (
        ("nvidia-gpu-operator", "gpu-cluster-policy")
        if settings.openshift
        else ("gpu-operator", "cluster-policy")
    )


def add_operator_config(bundle: Bundle, hosts: Sequence[Host], settings: Settings) -> None:
    namespace, policy = _operator(settings)
    configs = {config_name(host, settings): _config(host, settings) for host in hosts}
    # The operator gives this one to nodes that have no label yet.
    configs["all-disabled"] = [{"devices": "all", "mig-enabled": False}]
    data = {"config.yaml": dump_yaml(parted_config(configs))}
    bundle.add_yaml(
        "gpu-operator.yaml", manifests.manifest("v1", "ConfigMap", _OPERATOR_MAP, namespace, "mig", data=data)
    )
    bundle.warnings.append(
        "The operator has one MIG ConfigMap and one strategy for the whole cluster. If other nodes use MIG, "
        "add this config to the present ConfigMap and skip the patch."
    )
    spec = {"mig": {"strategy": settings.mig_strategy}, "migManager": {"config": {"name": _OPERATOR_MAP}}}
    bundle.add_step(
        "Give the GPU Operator the layout.",
        "kubectl apply --server-side --force-conflicts -f gpu-operator.yaml",
        f"kubectl patch clusterpolicies.nvidia.com/{policy} --type merge -p '{json.dumps({'spec': spec})}'",
    )


def add_script(bundle: Bundle, settings: Settings) -> None:
    bundle.files[_SCRIPT_FILE] = _SCRIPT.format(
        operator=_operator(settings)[0],
        kubectl=settings.kubectl,
        namespace=settings.namespace,
        component=manifests.COMPONENT_LABEL,
        mig=MIG_LABEL,
        fleet=FLEET_LABEL,
        place=NODE_LABEL,
        then=_RESTART_DRA * settings.dra,
    )
    bundle.warnings.append(
        f"{_SCRIPT_FILE} drains a node before it is first cut, of other people's pods too, and the cut may "
        "reboot it. "
        + (
            "The strategy 'single' cuts every GPU of the node."
            if settings.mig_strategy == "single"
            else "MIG is turned off on the node's GPUs that the layout does not use."
        )
    )


def partition(node: str, number: int | str, host: Host, settings: Settings, gpu: int | None = None) -> str:
    """`node` is shell text for its name."""
    return f'sh {_SCRIPT_FILE} "{node}" {number} {config_name(host, settings)}' + f" {gpu}" * (
        gpu is not None
    )


def add_power_step(bundle: Bundle, host: Host) -> None:
    if commands := power_commands(host):
        bundle.add_step(
            f"On node {host.node} itself, apply the power settings, and after each reboot.", *commands
        )


def add_nodes(bundle: Bundle, hosts: Sequence[Host], settings: Settings) -> None:
    add_operator_config(bundle, hosts, settings)
    add_script(bundle, settings)
    names = {host.node: f"$NODE_{host.node}" if hosts[1:] else "$NODE" for host in hosts}
    bundle.add_step(
        "Partition each node, whose name the variable holds. One that is already cut so is left running. "
        "To replace a lost node, run its line with the new node's name.",
        *(partition(names[host.node], host.node, host, settings) for host in hosts),
    )
    for host in hosts:
        add_power_step(bundle, host)
