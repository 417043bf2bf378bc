"""What a run says that it sent, when its load was changed."""

import numpy as np
import pytest

from migload.load.messages import Rescale
from migload.results.loads import load_warnings
from migload.results.manifest import Manifest
from migload.results.records import ROW, Records
from migload.run.active import ActiveRun
from migload.scenario.files import build_scenario
from support.locusts import batch

WORKLOADS = build_scenario({"workloads": [{"model": "m", "rate_per_user": 1}]}).workloads


@pytest.fixture
def run(tmp_path):
    return ActiveRun(tmp_path, Manifest(scenario={}, users=2))


def told(run):
    """The warm-up ends at 5 s. The records have 2 requests a second until 10 s, and then 4 until 20 s."""
    times_s = [*np.arange(0, 10, 0.5), *np.arange(10, 20, 0.25)]
    rows = np.frombuffer(b"".join(batch(1, scheduled_s=time_s).rows for time_s in times_s), ROW)
    return "".join(load_warnings(run.manifest, WORKLOADS, Records.from_rows(rows, [""]), 5, 20))


def test_each_load_is_told_with_its_time_and_the_rate_scale_of_the_form(run):
    run.count_users(0.1, 2)
    run.count_users(10, 3)
    run.rescale(10.2, Rescale(2, first=2))
    assert (
        "from 0.0 s, 2.00 requests/s with Rate Scale 2 and 2 users; "
        "from 5.0 s, 4.00 requests/s with Rate Scale 4 and 3 users." in told(run)
    )


def test_users_that_come_together_are_one_step_and_a_ramp_in_the_warmup_is_no_change(run):
    for at_s, users in [(0, 0), (0.7, 1), (1.7, 3), (1.8, 2)]:
        run.count_users(at_s, users)
    assert [(step.at_s, step.users) for step in run.manifest.loads] == [(0, 1), (1.7, 2)]
    assert told(run) == ""
    run.count_users(4, 3)
    assert "changed in the warm-up, so the figures are of 3.33 requests/s with 3 users." in told(run)


def test_a_long_ramp_is_told_by_its_ends(run):
    for users in range(1, 21):
        run.count_users(users - 1, users)
    assert "with 7 users; 11 more steps, which run.json lists under 'loads'; from 13.0 s" in told(run)
