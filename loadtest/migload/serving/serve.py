"""A layout that stays up for tests by hand."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.common.files import SCENARIO_FILE, claim_folder, write_atomically
from migload.scenario.credentials import without_tokens
from migload.scenario.files import dump_scenario
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint, ServerSpec
from migload.serving.fleet import Fleet, FleetOptions, start_fleet


def aimed_at(scenario: Scenario, endpoints: Sequence[Endpoint]) -> Scenario:
    """The same traffic for servers that already run, without what only starting them needs."""

    def narrowed(endpoint: Endpoint) -> Endpoint:
        """A slice's list names the workloads of all its servers, and a token is not for them all."""
        names = endpoint.workloads and tuple(workload.name for workload in scenario.taken_by(endpoint))
        tokens = scenario.tokens_known_to(endpoint.models or ())
        return endpoint.model_copy(update={"workloads": names, "metadata": tokens})

    unused = {"layouts": {}, "models": {}, "devices": (), "server": ServerSpec(), "preemption": None}
    unused |= {"tls": None, "metadata": without_tokens(scenario.metadata), "profile": None}
    return scenario.model_copy(update=unused | {"endpoints": tuple(map(narrowed, endpoints))})


@contextmanager
def serve_layout(
    scenario: Scenario, layout_name: str | None, out: Path | None, options: FleetOptions
) -> Iterator[tuple[Fleet, Path]]:
    """The fleet, and a folder with its logs and a scenario that loads it."""
    existed = out is not None and out.exists()
    folder = claim_folder(out, "serve")
    try:
        with start_fleet(scenario, layout_name, folder, options) as fleet:
            endpoints = [
                s.where.endpoint(
                    url=s.url, protocol=s.protocol, name=s.name, models=s.models, gpu=s.where.gpu
                )
                for s in fleet.servers
            ]
            write_atomically(folder / SCENARIO_FILE, dump_scenario(aimed_at(scenario, endpoints)))
            yield fleet, folder
    finally:
        # A refusal leaves nothing in it.
        if not existed:
            with suppress(OSError):
                folder.rmdir()


def wait_for_failure(fleet: Fleet) -> None:
    """Raise once a server has ended. Ctrl-C is the usual way out, and is no failure."""
    with suppress(KeyboardInterrupt):
        while not (failure := next(filter(None, (server.failure() for server in fleet.servers)), None)):
            time.sleep(0.2)
        raise CannotMeasure(failure)
