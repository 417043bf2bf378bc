"""Kubernetes objects, as plain values."""

import base64
import gzip
import math
from collections.abc import Sequence
from typing import Any

from migload.common.channel import SECRET_VARIABLE
from migload.common.files import SCENARIO_FILE
from migload.scenario.model_server import ModelServer
from migload.serving.deploy.replicas import Replicas
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import (
    MODELS_PATH,
    STAGED_PATH,
    TRITON_PORTS,
    USER_ID,
    Service,
    Topology,
    literal,
)
from migload.serving.slices import cpu_env

Manifest = dict[str, Any]

MASTER = "migload-master"
WORKERS = "migload-workers"
SCENARIO_MAP = "migload-scenario"
RESULTS_CLAIM = "migload-results"
WORKERS_SECRET = "migload-workers"
SECRETS = "migload-secrets"
RESULTS_PATH = "/results"
COMPONENT_LABEL = "app.kubernetes.io/component"
NAME_LABEL = "app.kubernetes.io/name"
OURS = "app.kubernetes.io/part-of=migload"
GROUP_LABEL, SERVES_LABEL = "migload/group", "migload/serves"
GPU_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
# Kubernetes' DNS may give a pod's address for 30 s after it left, and the router asks every 5 s.
LINGER_S = 40

_KIND_LABEL = "migload/kind"
# `kubectl apply` keeps a copy of each object in an annotation of 256 KiB at most.
_MOST_PLAIN_BYTES = 200_000
_LOCUST_PORT = 5557
_SMALL = {"cpu": "100m", "memory": "256Mi"}
_LOCUST = 'exec locust -f "$(migload locustfile)"'
# A Service takes connections once its server is ready. The arguments are their addresses.
_AWAIT_SERVERS = """\
import socket, sys, time
deadline = time.monotonic() + 1800
for address in sys.argv[1:]:
    while True:
        try:
            socket.create_connection(address.split(":"), 5).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                print(address, "is not ready:", error)
                sys.exit(3)
            time.sleep(2)
"""


def manifest(api: str, kind: str, name: str, namespace: str, component: str, **body: Any) -> Manifest:
    metadata = {"name": name, "namespace": namespace, "labels": _labels(name, component)}
    return {"apiVersion": api, "kind": kind, "metadata": metadata} | body


def volume_claim(name: str, size: str, settings: Settings, *, shared: bool) -> Manifest:
    spec = {
        "accessModes": ["ReadWriteMany" if shared else "ReadWriteOnce"],
        "resources": {"requests": {"storage": size}},
    }
    return manifest("v1", "PersistentVolumeClaim", name, settings.namespace, "storage", spec=spec)


def route_label(name: str) -> dict[str, str]:
    """On each server that takes requests for that address."""
    return {f"serves.migload/{name}": "true"}


def placed(replicas: Replicas) -> Manifest:
    """The part of a pod's spec that puts it where its slice is."""
    return ({"nodeSelector": replicas.nodes} if replicas.nodes else {}) | (
        {"tolerations": [GPU_TOLERATION]} if replicas.first.host else {}
    )


def spread(labels: dict[str, str], most: int | None) -> Manifest:
    """The part of a pod's spec that evens such pods out over nodes, with `most` on any one."""
    even = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    even["labelSelector"] = {"matchLabels": labels}
    # With fewer nodes than minDomains, the skew counts from 0, which makes it a limit.
    limit = even | {"maxSkew": most, "whenUnsatisfiable": "DoNotSchedule", "minDomains": 1_000_000}
    return {"topologySpreadConstraints": [even, limit] if most else [even]}


def lingering(pod: Manifest, seconds: int) -> Manifest:
    """A pod that goes on serving until those who send it requests know that it is leaving."""
    pod["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": seconds}}}
    return pod | {"terminationGracePeriodSeconds": seconds + 60}


def budget(name: str, component: str, labels: dict[str, str], most: int, settings: Settings) -> Manifest:
    spec = {"selector": {"matchLabels": labels}, "maxUnavailable": most}
    spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
    return manifest("policy/v1", "PodDisruptionBudget", name, settings.namespace, component, spec=spec)


def copy_pod(name: str, claim: str, path: str, settings: Settings, placement: Manifest) -> Manifest:
    """An idle pod with a volume mounted, for `kubectl cp`."""
    container = _migload("copy", ["sleep", "86400"], settings, {"files": path})
    spec = _migload_pod([container], "Never", settings) | placement
    spec |= {"terminationGracePeriodSeconds": 0, "volumes": [_claimed("files", claim)]}
    return manifest("v1", "Pod", name, settings.namespace, "copy", spec=spec)


def server(replicas: Replicas, topology: Topology, settings: Settings) -> Manifest:
    """A Deployment whose pods hold one slice each."""
    service = replicas.first
    own, rootless = service.own, topology.runs_rootless(service)
    container, more = _own_server(service, own) if own else _triton(service, topology, settings)
    ports = service.ports if own else TRITON_PORTS
    container |= {
        "image": topology.image(service),
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": _slice_resources(replicas, settings),
        "securityContext": confined(rootless=rootless),
    }
    container["volumeMounts"] += _mounts({"shm": "/dev/shm"})
    more["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    if service.gpu is None:
        container["env"] = _variables(cpu_env(service.slice.size)) + container.get("env", [])
    pod = pod_spec([container], USER_ID if rootless else None, settings) | placed(replicas) | more
    if replicas.claim:
        source = "resourceClaimName" if replicas.request else "resourceClaimTemplateName"
        pod["resourceClaims"] = [{"name": "slice", source: replicas.claim}]
    if not replicas.pinned:
        pod |= spread({_KIND_LABEL: service.name}, replicas.most_on_a_node)
    labels = {_KIND_LABEL: service.name, GROUP_LABEL: replicas.group, SERVES_LABEL: replicas.serves}
    for route in replicas.routes:
        labels |= route_label(route.name)
    template = pod_template(replicas.name, "server", lingering(pod, LINGER_S))
    template["metadata"]["labels"] |= labels
    # There is no spare slice for a new pod to start on.
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    count = len(replicas.services)
    return deployment(replicas.name, "server", template, settings, replicas=count, strategy=strategy)


def _triton(service: Service, topology: Topology, settings: Settings) -> tuple[Manifest, Manifest]:
    """Its part of the container, and of the pod."""
    mounts = {"models": MODELS_PATH, "staged": STAGED_PATH}
    container = {
        "name": "triton",
        "args": service.triton_command(topology.scenario.server.args),
        "volumeMounts": _mounts(mounts),
        **_readiness("/v2/health/ready", 600),
        "livenessProbe": _probe("/v2/health/live", failures=24),
    }
    volumes = [
        _claimed("models", settings.claim_of_models, readOnly=True),
        {"name": "staged", "emptyDir": {}},
    ]
    stage = _migload("stage", service.stage_command(), settings, mounts)
    return container, {"initContainers": [stage], "volumes": volumes}


def _own_server(service: Service, own: ModelServer) -> tuple[Manifest, Manifest]:
    command, plain = service.own_start("0.0.0.0")
    env = {variable["name"]: variable for variable in _variables(plain)}
    for name, entry in own.env.items():
        if entry.env:
            holder = f"MIGLOAD_SECRET_{entry.env}" if entry.prefix else name
            env[holder] = _from_secret(holder, SECRETS, entry.env)
            env.setdefault(name, {"name": name, "value": f"{literal(entry.prefix)}$({holder})"})
    mounts = {f"mount-{number}": mount for number, mount in enumerate(own.mounts)}
    container = {
        "name": "server",
        **({"command": command} if command else {}),
        "env": list(env.values()),
        "volumeMounts": [
            {"name": n, "mountPath": m.inside, "readOnly": m.readonly} for n, m in mounts.items()
        ],
        **_readiness(own.ready_path(service.models[0]), own.ready_timeout),
    }
    return container, {
        "volumes": [{"name": n, "hostPath": {"path": str(m.source)}} for n, m in mounts.items()]
    }


def locust(
    scenario_yaml: str, awaited: Sequence[str], tokens: Sequence[str], settings: Settings
) -> list[Manifest]:
    """Distributed Locust. The master's Job fails unless its exit status is 0, and is not tried again.

    `tokens` are the variables that the scenario's headers read.
    """
    master_script = (
        f"{_LOCUST} --master --master-bind-host 0.0.0.0 --expect-workers {settings.workers} "
        f"--expect-workers-max-wait 900 --headless --scenario /scenario/{SCENARIO_FILE} "
        f'--out "{RESULTS_PATH}/$HOSTNAME"'
    )
    mounts = {"scenario": "/scenario", "results": RESULTS_PATH}
    master = _migload("master", ["sh", "-c", master_script], settings, mounts)
    data: Manifest = {"data": {SCENARIO_FILE: scenario_yaml}}
    if len(text := scenario_yaml.encode()) > _MOST_PLAIN_BYTES:
        data = {"binaryData": {"scenario.gz": base64.b64encode(gzip.compress(text, mtime=0)).decode()}}
        unpack = f"gzip -dc /scenario/scenario.gz > /tmp/{SCENARIO_FILE}"
        master["command"][-1] = f"{unpack} && {master_script.replace('/scenario/', '/tmp/')}"
    master["ports"] = [{"name": "locust", "containerPort": _LOCUST_PORT}]
    waiter = _migload("await-servers", ["python", "-c", _AWAIT_SERVERS, *awaited], settings, {})
    volumes = [{"name": "scenario", "configMap": {"name": SCENARIO_MAP}}, _claimed("results", RESULTS_CLAIM)]
    master_pod = _migload_pod([master], "Never", settings) | {"initContainers": [waiter], "volumes": volumes}
    worker = _migload("worker", ["sh", "-c", f"{_LOCUST} --worker --master-host {MASTER}"], settings, {})
    for container in (master, worker):
        # No CPU limit, since throttling would show up as the generator's lateness.
        container["resources"] = {"requests": {"cpu": "1", "memory": "1Gi"}}
        container["env"] = [
            _from_secret(SECRET_VARIABLE, WORKERS_SECRET, "secret"),
            *(_from_secret(variable, SECRETS, variable) for variable in tokens),
        ]
    workers_pod = _migload_pod([worker], "OnFailure", settings)
    return [
        manifest("v1", "ConfigMap", SCENARIO_MAP, settings.namespace, "load", **data),
        service_for(MASTER, "load", {NAME_LABEL: MASTER}, {"locust": _LOCUST_PORT}, settings),
        _job(MASTER, master_pod, settings, backoffLimit=0),
        _job(WORKERS, workers_pod, settings, parallelism=settings.workers, backoffLimit=6 * settings.workers),
    ]


def _slice_resources(replicas: Replicas, settings: Settings) -> Manifest:
    """A pod that requests nothing is evicted first. A CPU limit would throttle it, so there is none."""
    service = replicas.first
    if service.gpu is None:
        return {"requests": {"cpu": str(service.slice.size), "memory": settings.server_memory}}
    requests = {"cpu": settings.server_cpu, "memory": settings.server_memory}
    if replicas.claim:
        part = {"request": replicas.request} if replicas.request else {}
        return {"requests": requests, "claims": [{"name": "slice"} | part]}
    plain = not service.gpu.cut or settings.mig_strategy == "single" or settings.managed == "gke"
    device = "gpu" if plain else f"mig-{service.slice.name.replace('+', '.')}"
    return {"requests": requests, "limits": {f"nvidia.com/{device}": "1"}}


def _from_secret(variable: str, secret: str, key: str) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _labels(name: str, component: str) -> dict[str, str]:
    return {NAME_LABEL: name, COMPONENT_LABEL: component, "app.kubernetes.io/part-of": "migload"}


def pod_template(name: str, component: str, pod: Manifest) -> Manifest:
    return {"metadata": {"labels": _labels(name, component)}, "spec": pod}


def deployment(name: str, component: str, template: Manifest, settings: Settings, **spec: Any) -> Manifest:
    spec |= {"selector": {"matchLabels": {NAME_LABEL: name}}, "template": template}
    return manifest("apps/v1", "Deployment", name, settings.namespace, component, spec=spec)


def _job(name: str, pod: Manifest, settings: Settings, **spec: Any) -> Manifest:
    spec["template"] = pod_template(name, "load", pod)
    return manifest("batch/v1", "Job", name, settings.namespace, "load", spec=spec)


def service_for(
    name: str,
    component: str,
    selector: dict[str, str],
    ports: dict[str, int],
    settings: Settings,
    **spec: Any,
) -> Manifest:
    spec["selector"] = selector
    spec["ports"] = [{"name": label, "port": port, "targetPort": label} for label, port in ports.items()]
    return manifest("v1", "Service", name, settings.namespace, component, spec=spec)


def _migload(name: str, command: list[str], settings: Settings, mounts: dict[str, str]) -> Manifest:
    container = {
        "name": name,
        "image": settings.migload_image,
        "command": command,
        "resources": {"requests": _SMALL},
        "securityContext": confined(rootless=True),
    }
    return container | ({"volumeMounts": _mounts(mounts)} if mounts else {})


def _migload_pod(containers: list[Manifest], restart: str, settings: Settings) -> Manifest:
    return pod_spec(containers, USER_ID, settings, fsGroup=USER_ID) | {"restartPolicy": restart}


def pod_spec(containers: list[Manifest], user_id: int | None, settings: Settings, **ids: int) -> Manifest:
    # OpenShift gives each namespace its own ids, and refuses a pod that asks for others.
    ids = {} if settings.openshift or user_id is None else {"runAsUser": user_id, **ids}
    user = {} if user_id is None else {"runAsNonRoot": True, **ids}
    return {
        # Kubernetes would set a variable for each Service, and Locust reads any that starts with LOCUST_.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {**user, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": containers,
    }


def confined(*, rootless: bool) -> Manifest:
    """Root may need its capabilities to read the models."""
    return {"allowPrivilegeEscalation": False, **({"capabilities": {"drop": ["ALL"]}} if rootless else {})}


def _mounts(paths: dict[str, str]) -> list[Manifest]:
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def _claimed(name: str, claim: str, **options: Any) -> Manifest:
    return {"name": name, "persistentVolumeClaim": {"claimName": claim} | options}


def _variables(env: dict[str, str]) -> list[Manifest]:
    return [{"name": name, "value": text} for name, text in env.items()]


def _readiness(path: str | None, start_s: float) -> Manifest:
    """A saturated server answers late. It must stay in its Service, or the test would measure that."""
    return {
        "startupProbe": _probe(path, failures=math.ceil(start_s / 5)),
        "readinessProbe": _probe(path, failures=12),
    }


def _probe(path: str | None, *, failures: int) -> Manifest:
    """With no `path`, it only connects to the gRPC port."""
    request = {"httpGet": {"path": path, "port": "http"}} if path else {"tcpSocket": {"port": "grpc"}}
    return {**request, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}
