"""The commands that take a cluster from one layout to the next, while its models go on serving."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from migload.common.errors import BadInput
from migload.common.wording import percent
from migload.serving.deploy import gpu_operator, manifests, router_pods
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.claims import claims
from migload.serving.deploy.losses import fleet_of
from migload.serving.deploy.replicas import FLEET_LABEL, NODE_LABEL, Replicas, node_labels, template_name
from migload.serving.deploy.router import ModelRoute
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Host, HostGpu, Topology

_Place = tuple[int, int]
"""A node's number, and a GPU's index in it."""
_Servers = dict[int | None, Replicas]
"""Those of one GPU, by their slices' starts."""

_PERMUTED = (
    "Kubernetes gives a pod any free slice of its size on its node. So the pods that stop for a GPU's new "
    "cut may be of other models than the plan's step assumed, until they start again in the same step."
)


class Deployed(NamedTuple):
    topology: Topology
    routes: list[ModelRoute]
    fleet: list[Replicas]

    @property
    def gpus(self) -> dict[_Place, HostGpu]:
        return {(host.node, gpu.index): gpu for host in self.topology.hosts for gpu in host.gpus}

    @property
    def servers(self) -> dict[_Place, _Servers]:
        servers: dict[_Place, _Servers] = {}
        for replicas in self.fleet:
            for service in replicas.services:
                servers.setdefault(service.place, {})[service.slice.start] = replicas
        return servers


class _Turn(NamedTuple):
    """GPUs of one node that reach their new state together."""

    places: list[_Place]
    start: int | None = None
    """Of the one slice that does."""
    spare: int | None = None
    """A spare GPU that runs a copy of their old servers meanwhile, or with no places is given back."""


class Changeover:
    def __init__(self, old: Deployed, new: Deployed, settings: Settings) -> None:
        self._old, self._new, self._settings = old, new, settings
        self._gpus, self._final_gpus = old.gpus, new.gpus
        self._servers, self._final_servers = old.servers, new.servers
        self._hosts = [*old.topology.hosts, *new.topology.hosts]
        self._borrowed: dict[int, list[Replicas]] = {}
        types = {place[0]: gpu.type for place, gpu in self._gpus.items()}
        for (node, _), gpu in self._final_gpus.items():
            if types.get(node, gpu.type) != gpu.type and not settings.managed:
                raise BadInput(
                    f"Node {node} has the GPU {types[node]} in the earlier layout, and {gpu.type} in this "
                    "one. Plan with --gpus-per-node."
                )

    def add_steps(self, bundle: Bundle) -> None:
        steps = Bundle(bundle.folder, bundle.source, bundle.files, [], bundle.warnings)
        self._add_routers(steps)
        if (plan := self._settings.plan) and plan.safe_at < 1:
            bundle.warnings.append(
                f"The steps keep the SLOs only up to {percent(plan.safe_at, 0)} of the plan's traffic. "
                "Make them before it comes, or at a quiet time."
                if plan.safe_at
                else "The steps are not known to keep the SLOs at any traffic. Make them at a quiet time."
            )
        if self._settings.managed:
            bundle.warnings.append(
                "A node pool's servers move all at once, and not in the plan's steps, so a model may be "
                "short of capacity until its new servers have started. Move when the traffic is low."
            )
        else:
            for turn in self._turns(bundle.warnings):
                self._take(turn, steps)
            gpu_operator.add_operator_config(bundle, self._hosts, self._settings)
            gpu_operator.add_script(bundle, self._settings)
        bundle.steps += steps.steps

    def _add_routers(self, bundle: Bundle) -> None:
        settings, objects = (
            self._settings,
            router_pods.headless([*self._old.fleet, *self._new.fleet], self._settings),
        )
        for route in (route for route in self._new.routes if route.routed):
            names, later = {w.name for w in route.workloads}, fleet_of(route, self._new.fleet)
            earlier = [
                r for r in self._old.fleet if any(w.name in names for at in r.routes for w in at.workloads)
            ]
            groups = router_pods.backends(earlier, _scale(earlier, later)) | router_pods.backends(later)
            objects += router_pods.routers(route, groups, self._new.topology, settings)
        bundle.add_yaml("routers.yaml", *objects)
        component = f"--selector {manifests.COMPONENT_LABEL}"
        if settings.autoscale:
            bundle.add_step(
                "Stop scaling, so that every replica runs.",
                f"{settings.kubectl} delete scaledobject {component}=autoscale",
            )
        bundle.add_step(
            "Let the routers send to the servers of both layouts.",
            "kubectl apply -f routers.yaml",
            f"{settings.kubectl} rollout status --timeout=30m deployment --selector {manifests.OURS}",
            f"kubectl apply -f servers.yaml {component}=address",
        )

    def _changed(self) -> list[_Place]:
        """New GPUs come first, and those that leave last."""

        def state(gpus: dict[_Place, HostGpu], servers: dict[_Place, _Servers], place: _Place) -> object:
            return place in gpus and (gpus[place].cut, sorted(r.name for r in servers[place].values()))

        return sorted(
            (
                place
                for place in self._gpus | self._final_gpus
                if state(self._gpus, self._servers, place)
                != state(self._final_gpus, self._final_servers, place)
            ),
            key=lambda place: (place in self._gpus, place not in self._final_gpus, place),
        )

    def _turns(self, warnings: list[str]) -> Iterator[_Turn]:
        """The plan's, and then whatever they leave. Each is taken before the next is asked for."""
        yield from self._merged(self._planned())
        if left := self._changed():
            warnings.append(
                "No plan has checked the order in which some GPUs change, so a model may be short of "
                "capacity meanwhile. For steps that keep the SLOs, plan with --from and --gpus-per-node."
            )
            yield from self._merged([_Turn([place]) for place in left])

    def _planned(self) -> list[_Turn]:
        was, now = ({gpu.number: at for at, gpu in gpus.items()} for gpus in (self._gpus, self._final_gpus))
        steps, turns = (self._settings.plan and self._settings.plan.steps) or (), list[_Turn]()
        borrowed: set[int] = set()
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if step.spare is not None:
                borrowed ^= {step.spare}
                copied = (
                    [was[following.was]]
                    if step.spare in borrowed and following and following.was in was
                    else []
                )
                turns.append(_Turn(copied, spare=step.spare))
                continue
            places = {numbers.get(at) for numbers, at in ((was, step.was), (now, step.gpu)) if at is not None}
            if len(places) != 1 or not (place := places.pop()):
                return []
            turns.append(_Turn([place], step.start))
        return turns

    def _merged(self, turns: Sequence[_Turn]) -> list[_Turn]:
        """A node's new GPUs can come together, and so can those that leave."""

        def key(turn: _Turn) -> object:
            comes_or_goes = [
                (at[0], at in self._gpus)
                for at in turn.places
                if (at in self._gpus) != (at in self._final_gpus)
            ]
            return comes_or_goes if comes_or_goes and turn.spare is None else object()

        groups = (list(group) for _, group in groupby(turns, key))
        return [group[0]._replace(places=[at for turn in group for at in turn.places]) for group in groups]

    def _take(self, turn: _Turn, bundle: Bundle) -> None:
        if turn.spare is not None:
            self._lend(turn.spare, turn.places, bundle)
            return
        node = turn.places[0][0]
        before, running = self._host(node), self._running(node)
        for place in turn.places:
            self._advance(place, turn.start)
        after, settings = self._host(node), self._settings
        labels = ",".join(f"{key}={value}" for key, value in node_labels(node, settings).items())
        what = f"GPU {', '.join(str(index) for _, index in turn.places)} of node {node}"
        cutting, released = [], []
        if not before.gpus:
            text, cutting = (
                f"Add $NODE_{node} as node {node}.",
                [gpu_operator.partition(f"$NODE_{node}", node, after, settings)],
            )
        elif not after.gpus:
            text, released = (
                f"Release node {node}.",
                [f"kubectl label node --selector {labels} {NODE_LABEL}- {FLEET_LABEL}-"],
            )
        elif gpu_operator.config_name(before, settings) == gpu_operator.config_name(after, settings):
            text = f"Change the servers of {what}."
        else:
            name = f"$(kubectl get node --selector {labels} -o jsonpath='{{.items[0].metadata.name}}')"
            gpu = None if _resets_all(before, after) or turn.places[1:] else turn.places[0][1]
            text = f"Cut {what} again." + " That drains the whole node, which no plan has checked." * (
                gpu is None
            )
            cutting = [gpu_operator.partition(name, node, after, settings, gpu)]
            if _PERMUTED not in bundle.warnings:
                bundle.warnings.append(_PERMUTED)
        self._hosts += [after] * bool(after.gpus)
        bundle.add_step(text, *cutting, *self._swap(running, self._running(node), bundle), *released)
        gpu_operator.add_power_step(
            bundle, Host(node, [g for g in after.gpus if (node, g.index) in turn.places])
        )

    def _advance(self, place: _Place, start: int | None) -> None:
        if place not in self._final_gpus:
            del self._gpus[place], self._servers[place]
        elif start is None or self._gpus[place].cut != self._final_gpus[place].cut:
            self._gpus[place], self._servers[place] = (
                self._final_gpus[place],
                dict(self._final_servers[place]),
            )
        else:
            self._servers[place] = self._servers[place] | {start: self._final_servers[place][start]}

    def _lend(self, spare: int, places: Sequence[_Place], bundle: Bundle) -> None:
        if not places:
            bundle.add_step(
                f"Give back the spare GPU {spare}.", *self._swap(self._borrowed.pop(spare, []), [], bundle)
            )
            return
        label, host = f"spare-{spare}", Host(spare, [replace(self._gpus[places[0]], index=0)])
        nodes = self._settings.node_labels | node_labels(label, self._settings)
        self._borrowed[spare] = [
            replace(
                r,
                name=f"{r.first.name}-s{spare}",
                nodes=nodes,
                claim=r.claim and template_name(r.first),
                request=None,
            )
            for r in self._servers[places[0]].values()
        ]
        self._hosts.append(host)
        bundle.add_step(
            f"Borrow GPU 0 of $SPARE_{spare}, a node of neither layout, for the next step's servers.",
            gpu_operator.partition(f"$SPARE_{spare}", label, host, self._settings),
            *self._swap([], self._borrowed[spare], bundle),
        )

    def _host(self, node: int) -> Host:
        return Host(node, [self._gpus[at] for at in sorted(at for at in self._gpus if at[0] == node)])

    def _running(self, node: int) -> list[Replicas]:
        """One for each pod."""
        return [r for place, servers in self._servers.items() if place[0] == node for r in servers.values()]

    def _swap(self, before: Sequence[Replicas], after: Sequence[Replicas], bundle: Bundle) -> list[str]:
        had, wanted = (Counter(replicas.name for replicas in pods) for pods in (before, after))
        kubectl, commands = self._settings.kubectl, []
        if gone := [name for name in had if name not in wanted]:
            commands.append(f"{kubectl} delete deployment --cascade=foreground {' '.join(gone)}")
        changed = {
            r.name: replace(r, services=[r.first] * wanted[r.name])
            for r in after
            if had[r.name] != wanted[r.name]
        }
        if changed:
            file = f"step-{sum(name.startswith('step-') for name in bundle.files) + 1}.yaml"
            ours = {replicas.first.name for replicas in self._new.fleet}
            objects = [
                manifests.server(
                    r, (self._new if r.first.name in ours else self._old).topology, self._settings
                )
                for r in changed.values()
            ]
            bundle.add_yaml(file, *claims(list(changed.values()), self._settings), *objects)
            commands.append(f"kubectl apply -f {file}")
        # Pods that a cut stopped must be back too.
        return commands + [f"{kubectl} rollout status --timeout=30m deployment {' '.join(wanted)}"] * bool(
            wanted
        )


def _resets_all(before: Host, after: Host) -> bool:
    """On these, mig-parted resets every GPU of the node when one changes its MIG mode."""
    modes = [{gpu.index for gpu in host.gpus if gpu.cut} for host in (before, after)]
    return modes[0] != modes[1] and after.gpus[0].type in ("a30", "a100-40gb", "a100-80gb")


def _scale(earlier: Sequence[Replicas], later: Sequence[Replicas]) -> float:
    """Brings the earlier weights to the later ones' scale: by a kind of server in both, or by their sums."""
    weights = {replicas.first.name: replicas.weight for replicas in later}
    for replicas in earlier:
        if replicas.first.name in weights:
            return weights[replicas.first.name] / replicas.weight
    old, new = (sum(r.weight * len(r.services) for r in fleet) for fleet in (earlier, later))
    return new / old if old else 1
