"""The power of simulated GPUs, estimated from how busy their slices are."""

from collections.abc import Sequence

from migload.common.arrays import Floats
from migload.results.manifest import EndpointInfo
from migload.simulation.seam import SimulatedServer


def estimated_power(
    servers: Sequence[SimulatedServer], endpoints: Sequence[EndpointInfo], busy: Floats
) -> tuple[float | None, float | None]:
    """The watts of all GPUs, and their watts at rest, if the profile has every server's.

    `busy` is the share of the time that each server is at work.
    """
    by_gpu: dict[str | None, dict[int, list[int]]] = {}
    for at, server in enumerate(servers):
        if not server.setting.power:
            return None, None
        by_gpu.setdefault(endpoints[server.endpoint].gpu, {}).setdefault(server.slice, []).append(at)
    total_w = total_idle_w = 0.0
    for slices in by_gpu.values():
        settings = [servers[at].setting for own in slices.values() for at in own]
        watts = idle_w = max(setting.idle_w for setting in settings)
        for own in slices.values():
            watts += sum(servers[at].setting.added_w * busy[at] for at in own) / max(1, busy[own].sum())
        total_w += min(watts, settings[0].model.site.hardware.power_limit_w or watts)
        total_idle_w += idle_w
    return float(total_w), total_idle_w
