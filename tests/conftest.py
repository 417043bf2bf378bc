import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
from gevent import monkey
from hypothesis import HealthCheck, settings

from migload.load.engine.compiled import prefer_compiled
from support.acceptance import pytest_terminal_summary
from support.awake import awake_cores
from support.hosts import host, make_host

__all__ = ["host", "make_host", "pytest_terminal_summary"]

# Compiled code enforces the annotations, so it can fail where the source would not.
prefer_compiled()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """Public files that users bring. They lie beside the checkout, as their licences differ from ours."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(autouse=True)
def _awake_when_alone(request):
    with awake_cores() if request.node.get_closest_marker("alone") else nullcontext():
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the quick ones keep every worker busy to the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    assert not monkey.is_anything_patched(), "Locust has patched this process: import support.locusts first"
