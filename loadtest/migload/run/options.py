"""How to carry out a run, apart from its scenario. Emulation is chosen here, and nowhere else."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from migload.common.errors import BadInput

if TYPE_CHECKING:
    from migload.scenario.schema import Scenario
    from migload.serving.factory import ServerFactory


@dataclass(frozen=True)
class RunOptions:
    yes: bool = False
    """The user has agreed to changes to the GPUs."""
    processes: int = 1
    users: int = 1
    emulate: Path | None = None
    quiet: bool = False

    @property
    def origin(self) -> Literal["measured", "emulated"]:
        return "emulated" if self.emulate else "measured"

    def server_factory(
        self, scenario: "Scenario", layout_name: str | None, gpu_type: str | None = None
    ) -> "ServerFactory":
        """`gpu_type` picks among those of an emulated profile."""
        from migload.serving.factory import ServerFactory

        if not self.emulate:
            return ServerFactory()
        if scenario.endpoints:
            raise BadInput(
                "--emulate is about servers that migload starts. Replace 'endpoints' with 'layouts'."
            )
        for workload in (w for w in scenario.workloads if w.api or w.model in scenario.own_servers):
            raise BadInput(
                f"'{workload.name}' cannot be emulated, since only Triton's models can. Predict it with "
                "`migload simulate`, or remove --emulate."
            )
        # The simulator takes most of a second to import.
        from migload.simulation.batcher.emulation import emulation

        return emulation(self.emulate, scenario, layout_name, gpu_type)
