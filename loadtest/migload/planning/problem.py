"""What every step of planning is given."""

from typing import NamedTuple

from migload.planning.format.rules import Rules
from migload.profiles.curves import Profile
from migload.scenario.schema import Scenario


class Problem(NamedTuple):
    scenario: Scenario
    """As the user wrote it."""
    profile: Profile
    gpu_types: list[str]
    rules: Rules
