"""A layout on Kubernetes: from partitioning the node to fetching the results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.files import SCENARIO_FILE, safe_name
from migload.common.wording import listing
from migload.serving.deploy import claims, losses, managed, manifests, router, router_pods
from migload.serving.deploy.autoscale import AUTOSCALE_FILE, add_autoscaling
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.gpu_operator import add_nodes
from migload.serving.deploy.manifests import MASTER, RESULTS_CLAIM, RESULTS_PATH
from migload.serving.deploy.migration import Changeover, Deployed
from migload.serving.deploy.parted import starved_slices
from migload.serving.deploy.replicas import Replicas, gather, ties_to_gpus
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import MODELS_PATH, Topology
from migload.serving.layout import servers_on

_MODELS_POD, _RESULTS_POD = "migload-copy-models", "migload-copy-results"
_SERVING_KINDS = (
    "core/v1/ConfigMap",
    "core/v1/Service",
    "apps/v1/Deployment",
    "policy/v1/PodDisruptionBudget",
)


def add_kubernetes(bundle: Bundle, topology: Topology, settings: Settings) -> None:
    new = _deployed(topology, settings, bundle.warnings)
    topology, routes, fleet = new
    _check(topology, settings)
    migration = None
    if settings.before:
        old = _deployed(settings.before, settings, [])
        settings = replace(settings, before=old.topology)
        migration = Changeover(old, new, settings)
    if not settings.image:
        bundle.warnings.append(
            f"The nodes must be able to pull {settings.migload_image}. To use your registry, give --image."
        )
    if topology.has_triton and not settings.models_claim:
        bundle.add_export_step(topology.scenario)
    bundle.add_image_step(settings, push=True)
    if settings.managed:
        managed.add_pools(bundle, topology, settings)
    elif topology.hosts and not migration:
        add_nodes(bundle, topology.hosts, settings)
    if settings.dra:
        bundle.warnings.append(
            "The claims need Kubernetes 1.34, and NVIDIA's DRA driver with `resources.gpus.enabled` and "
            "without `DynamicMIG`. Turn these nodes' device plugin off, or it gives out the same slices."
        )
    bundle.warnings += losses.loss_warnings(routes, fleet, topology, settings)
    _add_storage(bundle, topology, fleet[0], settings)
    _add_own_needs(bundle, topology, settings)
    if migration:
        migration.add_steps(bundle)
    _add_servers(bundle, new, settings)
    if (
        settings.managed
        and settings.before
        and (fewer := managed.shrinking(settings.before, topology, settings))
    ):
        bundle.add_step("Give back the nodes that are left over. Their pods move to the others.", *fewer)
    _add_load(bundle, new, settings)
    bundle.add_step("Remove the test.", "kubectl delete -f load.yaml")
    if settings.autoscale:
        add_autoscaling(bundle, routes, fleet, topology, settings)
    bundle.add_step(
        "Only to take the servers down again: the volumes stay, and so does the partitioning.",
        "kubectl delete"
        + "".join(f" -f {name}" for name in (AUTOSCALE_FILE, "servers.yaml") if name in bundle.files),
    )


def _deployed(topology: Topology, settings: Settings, warnings: list[str]) -> Deployed:
    if settings.managed:
        topology = topology.with_idle(managed.pool_filling)
    elif ties_to_gpus(topology, settings):
        topology = topology.with_idle(claims.filling)
    routes = router.plan_routes(topology, settings, warnings)
    return Deployed(topology, routes, gather(topology, routes, settings))


def _add_servers(bundle: Bundle, deployed: Deployed, settings: Settings) -> None:
    topology, routes, fleet = deployed
    objects = claims.claims(fleet, settings) + [manifests.server(r, topology, settings) for r in fleet]
    objects += [
        manifests.service_for(r.name, "server", {manifests.NAME_LABEL: r.name}, r.first.ports, settings)
        for r in fleet
        if r.addressed
    ]
    objects += losses.budgets(fleet, topology, settings)
    objects += router_pods.headless([r for r in fleet if any(route.routed for route in r.routes)], settings)
    for route in routes:
        if route.routed:
            groups = router_pods.backends(losses.fleet_of(route, fleet))
            objects += router_pods.routers(route, groups, topology, settings)
        objects += router_pods.addresses(route, settings)
    bundle.add_yaml("servers.yaml", *objects)
    bundle.add_addresses(routes, lambda name, port: f"{name}.{settings.namespace}:{port}")
    if not topology.hosts:
        bundle.warnings.append(
            "A CPU slice's pod requests its cores, and is not pinned to them as under `migload run`. "
            "On a busy node its timings will differ."
        )
    kinds: Sequence[str] = _SERVING_KINDS
    if settings.dra:
        kinds = (*kinds, "resource.k8s.io/v1/ResourceClaim", "resource.k8s.io/v1/ResourceClaimTemplate")
    ours = f"--selector '{manifests.OURS},{manifests.COMPONENT_LABEL} in (server, router, address)'"
    bundle.add_step(
        "Start the servers, and remove those of an earlier layout in this namespace. Pods that are alike in "
        "both go on running.",
        f"{settings.kubectl} apply -f servers.yaml --prune {ours} --prune-allowlist "
        + " --prune-allowlist ".join(kinds),
        f"{settings.kubectl} rollout status --timeout=30m deployment {ours}",
    )


def _add_own_needs(bundle: Bundle, topology: Topology, settings: Settings) -> None:
    """The secrets and the files that the models' own servers are given."""
    owns = {service.models[0]: service.own for service in topology.services if service.own}
    if names := dict.fromkeys(entry.env for own in owns.values() for entry in own.env.values() if entry.env):
        values = "".join(f' --from-literal={name}="${name}"' for name in names)
        bundle.add_step(
            "Store the servers' secrets, from your environment.",
            f"{settings.kubectl} create secret generic {manifests.SECRETS}{values}",
        )
    bundle.warnings += [
        f"The 'mounts' of '{model}' become hostPath volumes, so each of its nodes must have "
        f"{listing([str(mount.source) for mount in own.mounts])}, and the namespace must allow such volumes."
        for model, own in owns.items()
        if own.mounts
    ]


def _check(topology: Topology, settings: Settings) -> None:
    for service in topology.services:
        spec = service.slice.spec
        if service.gpu and len(servers_on(spec, topology.scenario)) > spec.servers:
            raise BadInput(
                f"The models on the slice {service.slice.name} need several servers, and Kubernetes gives a "
                "device to one container. Give each slice its 'models', or use --target compose."
            )
        if service.own and "host" not in service.own.placeholders:
            raise BadInput(
                f"In a pod, the server of '{service.models[0]}' must listen on every address. "
                'Give it "{host}" as its address, like --host, "{host}".'
            )
        if spec.servers > 1 or service.slice.sharing == "mps":
            raise BadInput(
                f"The slice {service.slice.name} is shared by servers or through MPS, and Kubernetes gives a "
                "device to one container. Use 'instances' in place of 'servers', or --target compose."
            )
    for host in topology.hosts if settings.mig_strategy == "single" else ():
        if len({(s.name, len(gpu.cut)) for gpu in host.gpus for s in gpu.slices}) > 1:
            raise BadInput(
                "The strategy 'single' needs all of a node's slices to be alike. Use --mig-strategy mixed."
            )
    for gpu in (
        gpu for host in topology.hosts for gpu in host.gpus if settings.managed not in ("gke", "aks")
    ):
        for name in starved_slices(gpu):
            raise BadInput(
                f"The GPU Operator makes the slice {name} of the {gpu.type} with only the SMs of a plain 1g, "
                "so it would be slower than it was profiled. Use a 2g, which has the same memory, or plan "
                "from a profile without that slice."
            )
    if settings.dra and not topology.hosts:
        raise BadInput("--dra claims GPUs, and the layout has CPU slices. Leave it out.")


def _add_storage(bundle: Bundle, topology: Topology, first: Replicas, settings: Settings) -> None:
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": settings.namespace}}
    volumes = [manifests.volume_claim(RESULTS_CLAIM, "10Gi", settings, shared=False)]
    many_nodes = len(topology.hosts) != 1 or bool(settings.managed)
    if own_claim := topology.has_triton and not settings.models_claim:
        volumes.append(manifests.volume_claim(settings.claim_of_models, "20Gi", settings, shared=many_nodes))
    bundle.add_yaml("storage.yaml", namespace, *volumes)
    needs = " Servers may land on several nodes, so the storage class must offer ReadWriteMany."
    bundle.add_step(
        "Make the namespace and the volumes." + needs * (many_nodes and own_claim),
        "kubectl apply -f storage.yaml",
    )
    if not own_claim:
        return
    placement = manifests.placed(first) if not settings.before else {}
    pod = manifests.copy_pod(_MODELS_POD, settings.claim_of_models, MODELS_PATH, settings, placement)
    bundle.add_yaml("copy-models.yaml", pod)
    repository = bundle.quoted(topology.scenario.model_repository)
    # tar follows links, which `kubectl cp` would skip.
    unpack = f"{settings.kubectl} exec -i {_MODELS_POD} -- tar -xf - -C {MODELS_PATH}"
    upload = f"(cd {repository} && tar -chf - -- */) | {unpack}"
    bundle.add_step("Copy the models to their volume.", *_through("copy-models.yaml", [upload]))


def _add_load(bundle: Bundle, deployed: Deployed, settings: Settings) -> None:
    topology, routes, fleet = deployed
    uploads: dict[Path, str] = {}

    def on_volume(path: Path) -> str:
        return uploads.setdefault(path, f"{RESULTS_PATH}/input-{len(uploads)}-{safe_name(path.name)}")

    names = {s.number: _reached_at(replicas) for replicas in fleet for s in replicas.services}
    servers = [
        replace(s, name=names[s.number]).endpoint(f"{names[s.number]}:{s.port}", None)
        for s in topology.services
    ]
    endpoints = router.routed_endpoints(routes, servers, lambda route, port: f"{route.name}:{port}")
    scenario = topology.aimed_at(endpoints)
    if scenario.power and scenario.power.source != "dcgm":
        scenario = scenario.model_copy(update={"power": None})
    if topology.hosts and not scenario.power:
        bundle.warnings.append(
            "The test will report no power. For that, point the scenario at the node's dcgm-exporter: "
            "`power: {source: dcgm, url: ..., gpus: [0]}`."
        )
    bundle.add_scenario(scenario, on_volume)
    awaited = list(dict.fromkeys(f"{_reached_at(replicas)}:{replicas.first.port}" for replicas in fleet))
    awaited += [f"{route.name}:{route.services[0].port}" for route in routes if route.routed]
    tokens = sorted({h.env for endpoint in scenario.endpoints for h in endpoint.metadata.values() if h.env})
    bundle.add_yaml("load.yaml", *manifests.locust(bundle.files[SCENARIO_FILE], awaited, tokens, settings))
    bundle.add_yaml(
        "copy-results.yaml", manifests.copy_pod(_RESULTS_POD, RESULTS_CLAIM, RESULTS_PATH, settings, {})
    )
    kubectl = settings.kubectl
    if uploads:
        copies = [
            f"{kubectl} cp {bundle.quoted(path)} {_RESULTS_POD}:{there}" for path, there in uploads.items()
        ]
        bundle.add_step("Copy the files that the scenario reads.", *_through("copy-results.yaml", copies))
    bundle.add_step(
        "Make the secret by which Locust's master and its workers know each other.",
        f"{kubectl} create secret generic {manifests.WORKERS_SECRET} "
        '--from-literal=secret="$(openssl rand -hex 32)"',
    )
    pod = f"pod --selector job-name={MASTER}"
    ended = "{.status.succeeded}{.status.failed}"
    exit_code = "{.items[0].status.containerStatuses[0].state.terminated.exitCode}"
    bundle.add_step(
        "Run the test. The Job succeeds only if the SLOs are met. The last command prints the exit status.",
        "kubectl apply -f load.yaml",
        f"until {kubectl} get job/{MASTER} -o jsonpath='{ended}' | grep -q 1; do sleep 5; done",
        f"{kubectl} logs job/{MASTER} --container master",
        f"{kubectl} get {pod} -o jsonpath='{exit_code}'",
    )
    fetch = f"{kubectl} cp {_RESULTS_POD}:{RESULTS_PATH} results"
    bundle.add_step(
        "Fetch the results. Each run has a folder with its report.", *_through("copy-results.yaml", [fetch])
    )


def _reached_at(replicas: Replicas) -> str:
    if replicas.addressed:
        return replicas.name
    return next((route.name for route in replicas.routes if not route.routed), replicas.group)


def _through(file: str, commands: list[str]) -> list[str]:
    """`commands`, while the pod in `file` is up."""
    start = [f"kubectl apply -f {file}", f"kubectl wait --for=condition=Ready --timeout=10m -f {file}"]
    return [*start, *commands, f"kubectl delete -f {file}"]
