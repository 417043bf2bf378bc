"""What was sent, where the web UI or a load shape changed the load during a run."""

from collections.abc import Sequence

import numpy as np

from migload.common.wording import listing, number, plural
from migload.results.manifest import LoadStep, Manifest
from migload.results.records import Records
from migload.scenario.workload import Workload

_MOST_TOLD = 5


def load_warnings(
    manifest: Manifest, workloads: Sequence[Workload], records: Records, start_s: float, end_s: float
) -> list[str]:
    """The times are those of the measured time. The rates are counted in the records, a chain as one."""
    steps = manifest.loads
    edges_s = np.clip([*(step.at_s for step in steps), end_s], start_s, end_s).tolist()
    spans = [span for span in zip(steps, edges_s, edges_s[1:], strict=False) if span[1] < span[2]]
    if len(steps) < 2 or all((step.scale, step.users) == (1, manifest.users) for step, *_ in spans):
        return []
    first_steps = np.array([not workload.after for workload in workloads])

    def sent(step: LoadStep, from_s: float, to_s: float) -> str:
        rate = first_steps[records.between(from_s, to_s).workload].sum() / (to_s - from_s)
        settings = [f"Rate Scale {manifest.rate_scale * step.scale:g}"] if manifest.rate_scale else []
        settings += [] if step.users is None else [plural(step.users, "user")]
        return f"{number(rate, 'requests/s')} with {listing(settings)}"

    if spans[1:]:
        parts = [f"from {span[1] - start_s:,.1f} s, {sent(*span)}" for span in spans]
        if len(parts) > _MOST_TOLD:
            parts[2:-2] = [f"{len(parts) - 4:,} more steps, which run.json lists under 'loads'"]
        told = f"The load changed in the measured time, so the figures mix these loads: {'; '.join(parts)}."
    else:
        told = f"The load was changed in the warm-up, so the figures are of {sent(*spans[0])}."
    closed = [f"'{workload.name}'" for workload in workloads if workload.concurrency]
    if closed and manifest.rate_scale:
        told += f" The concurrency of {listing(closed)} stayed the same."
    return [f"{told} The stored scenario and command give the load that the run began with."]
