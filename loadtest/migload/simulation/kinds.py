"""The kinds of server: each folder here has a `model.py`, whose `KIND` is a `ServerModel`."""

import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path

from migload.profiles.curves import Profile, Site
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.simulation.seam import ServerModel

KINDS: list[type[ServerModel]] = [
    importlib.import_module(f"{__package__}.{folder.name}.model").KIND
    for folder in pkgutil.iter_modules([str(Path(__file__).parent)])
    if folder.ispkg
]


def kind_of(scenario: Scenario, workload: Workload) -> type[ServerModel]:
    return next(kind for kind in KINDS if kind.takes(scenario, workload))


def server_model(
    scenario: Scenario, profile: Profile, site: Site, workloads: Iterable[Workload]
) -> ServerModel:
    own = tuple(workloads)
    return kind_of(scenario, own[0])(scenario, profile, site, own)
