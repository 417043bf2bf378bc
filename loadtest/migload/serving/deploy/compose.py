"""A layout as a Docker Compose project, with one container for each server."""

import math
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput
from migload.common.files import SCENARIO_FILE
from migload.scenario.model_server import ModelServer
from migload.serving.deploy import router
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.compose_env import SPARE_CPUS, add_devices_script, cpus_of, device_of
from migload.serving.deploy.parted import add_partitioning
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import (
    HTTP_PORT,
    MODELS_PATH,
    STAGED_PATH,
    TRITON_PORTS,
    USER_ID,
    Service,
    Topology,
    dns_label,
    literal,
)
from migload.serving.docker import LOOPBACK, REGISTER_RUNTIME
from migload.serving.slices import cpu_env

_PIPES_PATH = "/mps"
_NO_NEW_PRIVILEGES = {"security_opt": ["no-new-privileges:true"]}
# A published port would put Docker's proxy in the path of every request.
_SERVING: dict[str, Any] = {"network_mode": "host", "shm_size": "2g", "ulimits": {"memlock": -1}}


def add_compose(bundle: Bundle, topology: Topology, settings: Settings) -> None:
    if len(topology.hosts) > 1:
        raise BadInput(
            f"The layout needs {len(topology.hosts)} hosts, and Compose drives one. Use --target kubernetes, "
            "or give --devices an index for each GPU if they are all of one type."
        )
    bundle.add_export_step(topology.scenario)
    if topology.has_triton:
        bundle.add_image_step(settings, push=False)
    if topology.hosts:
        bundle.add_step(
            "Register NVIDIA's runtime with Docker, unless `docker info` lists it under Runtimes.",
            REGISTER_RUNTIME,
        )
        add_partitioning(bundle, topology)
    add_devices_script(bundle, topology)
    if any(service.slice.sharing == "mps" for service in topology.services):
        bundle.warnings.append(
            "A server that misses the MPS daemon runs without it and says nothing. "
            "Check that nvidia-smi lists each one with the type M+C."
        )
    routes = [route for route in router.plan_routes(topology, settings, bundle.warnings) if route.routable]
    ports = router.host_ports(routes)

    def at(name: str, port: int) -> str:
        return f"{LOOPBACK}:{ports[name] + port - HTTP_PORT}"

    project = _project(bundle, topology, settings)
    started = [service.name for service in topology.services]
    if routes:
        bundle.files[router.ROUTER_FILE] = router.router_config(
            routes,
            lambda route, port: [
                router.Backend(_address(s, port), s.slice.server_weight) for s in route.services
            ],
            lambda route, port: [at(name, port) for name in route.addresses],
            [f"server {{ listen {LOOPBACK}:{router.HEALTH_PORT}; return 204; }}"],
            max(
                router.ROUTER_WORKERS,
                math.ceil(sum(router.router_cores(route, settings) for route in routes)),
            ),
        )
        project["services"][router.ROUTER] = _router(topology, settings)
        started.append(router.ROUTER)
    bundle.add_yaml("compose.yaml", project)
    servers = [s.endpoint(_address(s, s.port), s.gpu.index if s.gpu else None) for s in topology.services]
    endpoints = router.routed_endpoints(routes, servers, lambda route, port: at(route.name, port))
    bundle.add_scenario(topology.aimed_at(endpoints), bundle.relative)
    bundle.add_addresses(routes, at)
    bundle.add_step(
        "Start the servers, which listen on loopback."
        + " MODEL_REPOSITORY moves the models' folder." * topology.has_triton,
        "docker compose up --detach --wait " + " ".join(started),
    )
    pinned = "" if topology.hosts else f'. ./.env && taskset --cpu-list "${SPARE_CPUS}" '
    bundle.add_step(
        "Test them, and stop them.", f"{pinned}migload run {SCENARIO_FILE}", "docker compose down --volumes"
    )


def _host_port(service: Service, port: int) -> int:
    return port + 10 * service.number


def _address(service: Service, port: int) -> str:
    return f"{LOOPBACK}:{_host_port(service, port)}"


def _project(bundle: Bundle, topology: Topology, settings: Settings) -> dict[str, Any]:
    services: dict[str, Any] = {}
    volumes: dict[str, Any] = {"staged": {}} if topology.has_triton else {}
    staged = {"type": "volume", "source": "staged", "target": STAGED_PATH}
    for service in topology.services:
        if service.own:
            services[service.name] = _own_server(service, service.own, topology, bundle)
        else:
            models = _models_mount(bundle, topology)
            services[service.name] = _triton(service, topology, [models, staged | {"read_only": True}])
            services[f"stage-{service.number}"] = {
                "image": settings.migload_image,
                "command": service.stage_command(),
                # A new volume belongs to root.
                "user": "0",
                "network_mode": "none",
                "volumes": [models, staged],
            }
            _wait_for(services[service.name], f"stage-{service.number}", "service_completed_successfully")
        if service.gpu and service.slice.sharing == "mps":
            daemon = f"mps-gpu{service.gpu.index}-{service.position}"
            # Unlike a plain volume, this one can be written without root.
            volumes[daemon] = {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "mode=1777"}}
            services[daemon] = _mps_daemon(service, topology, daemon)
            _join_mps(services[service.name], daemon, service.slice.spec.mps_threads)
    return {"name": f"migload-{dns_label(topology.layout)}", "services": services, "volumes": volumes}


def _triton(service: Service, topology: Topology, volumes: list[dict[str, Any]]) -> dict[str, Any]:
    listening = [
        flag
        for name, port in TRITON_PORTS.items()
        for flag in (f"--{name}-address={LOOPBACK}", f"--{name}-port={_host_port(service, port)}")
    ]
    ready = _answers(f"{_address(service, HTTP_PORT)}/v2/health/ready")
    return _on_slice(service, topology) | {
        "command": service.triton_command([*listening, *topology.scenario.server.args]),
        **_SERVING,
        "volumes": volumes,
        "healthcheck": ready | {"start_period": "10m"},
    }


def _own_server(service: Service, own: ModelServer, topology: Topology, bundle: Bundle) -> dict[str, Any]:
    command, env = service.own_start(LOOPBACK, _host_port(service, 0))
    container = _on_slice(service, topology) | _SERVING
    if command:
        container["entrypoint"] = command
    container["environment"] |= env | {
        name: f"{literal(entry.prefix)}${{{entry.env}:?}}" for name, entry in own.env.items() if entry.env
    }
    container["volumes"] = [
        _bind(literal(_local_path(bundle, mount.source)), literal(mount.inside), read_only=mount.readonly)
        for mount in own.mounts
    ]
    if path := own.ready_path(service.models[0]):
        ready = _answers(_address(service, service.port) + literal(path))
        container["healthcheck"] = ready | {"start_period": f"{math.ceil(own.ready_timeout)}s"}
    return container


def _on_slice(service: Service, topology: Topology) -> dict[str, Any]:
    """A container of the service's image that is confined to its slice."""
    container: dict[str, Any] = {"image": topology.image(service)} | _NO_NEW_PRIVILEGES
    if topology.runs_rootless(service):
        container |= {"user": f"${{TRITON_USER:-{USER_ID}}}", "cap_drop": ["ALL"]}
    if service.gpu is None:
        return container | {"cpuset": cpus_of(service, topology), "environment": cpu_env(service.slice.size)}
    # A device reservation may go through a CDI spec, which does not know slices made since it was written.
    device = device_of(service.gpu, service.position)
    return container | {"runtime": "nvidia", "environment": {"NVIDIA_VISIBLE_DEVICES": device}}


def _router(topology: Topology, settings: Settings) -> dict[str, Any]:
    target = f"{router.ROUTER_PATH}/{router.ROUTER_FILE}"
    container = {
        "image": settings.router_image,
        "entrypoint": [*router.ROUTER_COMMAND, target],
        "user": str(router.ROUTER_USER_ID),
        "cap_drop": ["ALL"],
        **_NO_NEW_PRIVILEGES,
        "network_mode": "host",
        "volumes": [_bind(f"./{router.ROUTER_FILE}", target)],
        "healthcheck": _answers(f"{LOOPBACK}:{router.HEALTH_PORT}"),
    }
    return container | ({} if topology.hosts else {"cpuset": f"${{{SPARE_CPUS}:-}}"})


def _answers(url: str) -> dict[str, Any]:
    return {"test": ["CMD", "curl", "--fail", "--silent", f"http://{url}"], "interval": "5s"}


def _local_path(bundle: Bundle, path: Path) -> str:
    relative = bundle.relative(path)
    return relative if relative.startswith("..") else f"./{relative}"


def _models_mount(bundle: Bundle, topology: Topology) -> dict[str, Any]:
    path = _local_path(bundle, topology.scenario.model_repository)
    if "}" in path or "$" in path:
        raise BadInput(f"Compose would read the $ or }} in {path} as part of a variable. Rename that folder.")
    return _bind(f"${{MODEL_REPOSITORY:-{path}}}", MODELS_PATH)


def _bind(source: str, target: str, read_only: bool = True) -> dict[str, Any]:
    mount = {"type": "bind", "source": source, "target": target, "read_only": read_only}
    return mount | {"bind": {"create_host_path": False}}


def _mps_daemon(service: Service, topology: Topology, name: str) -> dict[str, Any]:
    answers = ["CMD-SHELL", "echo get_server_list | nvidia-cuda-mps-control"]
    daemon = _on_slice(service, topology)
    daemon["environment"] |= {"CUDA_MPS_PIPE_DIRECTORY": _PIPES_PATH, "CUDA_MPS_LOG_DIRECTORY": _PIPES_PATH}
    return daemon | {
        "command": ["nvidia-cuda-mps-control", "-f"],
        "ipc": "host",
        "volumes": [{"type": "volume", "source": name, "target": _PIPES_PATH}],
        "healthcheck": {"test": answers, "interval": "5s"},
    }


def _join_mps(server: dict[str, Any], daemon: str, threads: int | None) -> None:
    del server["shm_size"]
    server["ipc"] = "host"
    server["environment"]["CUDA_MPS_PIPE_DIRECTORY"] = _PIPES_PATH
    if threads:
        server["environment"]["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(threads)
    server["volumes"].append({"type": "volume", "source": daemon, "target": _PIPES_PATH})
    _wait_for(server, daemon, "service_healthy")


def _wait_for(service: dict[str, Any], other: str, condition: str) -> None:
    service.setdefault("depends_on", {})[other] = {"condition": condition}
