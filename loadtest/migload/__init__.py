"""Load testing and capacity planning for inference on partitioned GPUs.

The names in `__all__` and `open` are the public Python API, and every module under this package is internal.
Each name is imported on first use. None of them imports Locust, so gevent patches nothing here.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from migload.api import capacity, compare, confirm, plan, run_scenario, simulate
    from migload.common.errors import BadInput, CannotMeasure, MigloadError
    from migload.notebook.results import open as open
    from migload.notebook.results import open_run
    from migload.planning.plan import NoPlan, Plan
    from migload.results.folder import Run
    from migload.results.summary import Summary
    from migload.scenario.files import load_scenario
    from migload.scenario.schema import Scenario

__all__ = [
    "BadInput",
    "CannotMeasure",
    "MigloadError",
    "NoPlan",
    "Plan",
    "Run",
    "Scenario",
    "Summary",
    "capacity",
    "compare",
    "confirm",
    "load_scenario",
    "open_run",
    "plan",
    "run_scenario",
    "simulate",
]

# `from migload import *` must not replace the built-in.
_PUBLIC = [*__all__, "open"]
# The quickest to import come first.
_HOMES = ("common.errors", "scenario.files", "results.summary", "notebook.results", "planning.plan", "api")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in _PUBLIC else ():
        if found := getattr(importlib.import_module(f"migload.{home}"), name, None):
            return found
    raise AttributeError(f"module 'migload' has no attribute '{name}'")


def __dir__() -> list[str]:
    return _PUBLIC
