"""`profile fit` on runs of token servers, whose records are those of a known engine."""

from dataclasses import replace

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.protocols.server_limits import ServerLimits
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow
from migload.results.folder import save_run
from migload.results.manifest import Origin
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile.fitting import fit_profile
from support.made_up_engines import TIMES, columns, poisson, prediction_errors

TRUE = ProfileRow(**columns() | TIMES._asdict(), power_w=150, idle_w=60, drift=0)
TOLD = ServerLimits(engine="vllm", max_batch=32, max_batch_tokens=2048, kv_tokens=40_000, steps_ahead=0)
LENGTHS = {"prompt_tokens": {"uniform": [300, 900]}, "output_tokens": {"uniform": [10, 100]}}


def live_run(folder, limits=TOLD, kind="measured", **keys):
    """Two replicas, which do not count their cache hits."""
    workload = {"model": "chat", "rate": 3, "turns": 3, "think": "1s", "shared_prefix": 256} | LENGTHS | keys
    given = {"duration": 12, "warmup": 2, "workloads": [workload], "layouts": {"l": "2x1g"}}
    played = simulate(build_scenario(given), Profile([TRUE]))
    endpoints = [endpoint.model_copy(update={"limits": limits}) for endpoint in played.manifest.endpoints]
    manifest = played.manifest.model_copy(
        update={"origin": Origin(kind=kind, device="gpu"), "endpoints": endpoints}
    )
    records = replace(played.records, cached_tokens=None, reusable_tokens=played.records.cached_tokens)
    return save_run(folder, manifest, records)


def test_sessions_on_two_replicas_give_one_row_with_its_power(tmp_path):
    (row,), warnings = fit_profile([live_run(tmp_path)])
    assert (row.slice, row.batch, row.kv_tokens, row.origin, warnings) == (
        "1g.10gb",
        32,
        40_000,
        "measured",
        [],
    )
    assert np.abs(list(prediction_errors(row, poisson(600, 4)).values())).max() < 0.06
    assert (row.power_w, row.idle_w) == pytest.approx((150, 60), rel=0.05)


def test_runs_that_disagree_with_each_other_or_a_flag_are_refused(tmp_path):
    runs = [
        live_run(tmp_path / "a"),
        live_run(tmp_path / "b", TOLD.model_copy(update={"max_batch_tokens": 512})),
    ]
    with pytest.raises(BadInput, match="more than one max_batch_tokens"):
        fit_profile(runs)
    with pytest.raises(BadInput, match="said that its max_batch is 32"):
        fit_profile(runs[:1], given=ServerLimits(max_batch=8))
    with pytest.raises(BadInput, match="is a simulation"):
        fit_profile([live_run(tmp_path / "c", kind="simulated")])
