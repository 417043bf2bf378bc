"""What a deployment needs to know besides the scenario."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

from migload.common.errors import BadInput
from migload.serving.deploy.scaling import START_S
from migload.serving.deploy.topology import Topology
from migload.serving.docker import check_image

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_LABEL_PART = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


class PoolFacts(NamedTuple):
    slices: int
    capacity_rps: float
    """Of them all."""
    held_rps: float
    """The traffic that the plan vouches for, after the loss that it survives."""


class PlannedStep(NamedTuple):
    """GPUs go by their places in the lists of the earlier layout and of the new one."""

    was: int | None
    gpu: int | None
    start: int | None = None
    """Of the one slice that changes its server."""
    spare: int | None = None
    """The spare GPU that is borrowed for the next step, or given back."""


@dataclass(frozen=True)
class PlanFacts:
    """What a plan knows that its scenario does not."""

    pools: Mapping[str, PoolFacts]
    """By workload."""
    headroom: float = 0.0
    start_s: float = START_S
    steps: Sequence[PlannedStep] | None = None
    """From the fleet before, in an order that keeps the SLOs. None for a plan from nothing."""
    safe_at: float = 1.0
    """The share of the traffic at which they do."""


@dataclass(frozen=True)
class Settings:
    image: str | None = None
    workers: int = 2
    namespace: str = "migload"
    node_selector: Sequence[str] = ()
    mig_strategy: str = "mixed"
    models_claim: str | None = None
    router: bool = True
    router_image: str = "nginx:1.28-alpine"
    server_cpu: str = "1"
    server_memory: str = "4Gi"
    dra: bool = False
    managed: str | None = None
    openshift: bool = False
    autoscale: bool = False
    prometheus: str = "http://prometheus-server.prometheus"
    start_s: float = START_S
    plan: PlanFacts | None = None
    before: Topology | None = None
    """The deployment that this one replaces."""

    def __post_init__(self) -> None:
        check_image(self.migload_image)
        check_image(self.router_image)
        if not re.fullmatch(r"[1-9][0-9]*m|(?=.*[1-9])[0-9]+(\.[0-9]{1,3})?", self.server_cpu):
            raise BadInput(f"--server-cpu '{self.server_cpu}' is not a number of cores. Write 2 or 500m.")
        # Kubernetes takes `4m` as four thousandths of a byte, and `4` as four bytes.
        if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", self.server_memory):
            raise BadInput(f"--server-memory '{self.server_memory}' is not a size. Write 512Mi or 8Gi.")
        if not re.fullmatch(r"https?://[\w.:/\[\]-]+", self.prometheus, re.ASCII):
            raise BadInput(f"--prometheus must be an address with no password, like {Settings.prometheus}.")
        if self.managed and self.openshift:
            raise BadInput("--managed and --openshift are different clusters. Give one of them.")
        if self.autoscale and not self.router:
            raise BadInput("--autoscale counts requests at the router. Remove --no-router.")
        names = {
            "--namespace": (self.namespace, _DNS_LABEL),
            "--models-claim": (self.models_claim, _DNS_NAME),
        }
        for flag, (name, pattern) in names.items():
            if name is not None and not re.fullmatch(pattern, name):
                raise BadInput(
                    f"Kubernetes refuses {flag} '{name}'. Use lower-case letters, digits and dashes."
                )
        for label in self.node_selector:
            if not re.fullmatch(rf"({_DNS_NAME}/)?{_LABEL_PART}=({_LABEL_PART})?", label):
                raise BadInput(f"--node-selector '{label}' is not a label. Write it like pool=a100.")

    @property
    def migload_image(self) -> str:
        return self.image or f"migload:{version('migload')}"

    @property
    def kubectl(self) -> str:
        return f"kubectl -n {self.namespace}"

    @property
    def claim_of_models(self) -> str:
        return self.models_claim or "migload-models"

    @property
    def node_labels(self) -> dict[str, str]:
        return dict(label.split("=") for label in self.node_selector)
