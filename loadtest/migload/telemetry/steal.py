"""Time that a hypervisor or a CPU quota took from this machine."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from migload.common.cgroups import cpu_quota, throttled_periods
from migload.common.warning_codes import CodedWarning, WarningCode

_NOTICEABLE_SHARE = 0.05
# A quota is counted in periods, and a stop in more than this share of them shows in a P99.
_PERIOD_S, _NOTICEABLE_STOPS = 0.1, 0.01

STOLEN = CodedWarning.of(
    WarningCode.CPU_STEAL,
    f"The hypervisor withheld over {_NOTICEABLE_SHARE:.0%} of this machine's CPU time (steal, in top), "
    "which can pass as the server's latency. Measure on dedicated cores.",
)


@contextmanager
def watching_steal(warnings: list[str]) -> Iterator[None]:
    started_s, before_s, stops = time.monotonic(), _stolen_s(), throttled_periods()
    yield
    core_s = (time.monotonic() - started_s) * (psutil.cpu_count() or 1)
    if _stolen_s() - before_s > _NOTICEABLE_SHARE * core_s:
        warnings.append(STOLEN)
    if (throttled_periods() - stops) * _PERIOD_S > _NOTICEABLE_STOPS * (time.monotonic() - started_s):
        stopped = (
            f"This job's quota of {cpu_quota() or 0:g} cores ran out during the run, and the pauses can pass "
            "as the server's latency. Raise its CPU limit."
        )
        warnings.append(CodedWarning.of(WarningCode.CPU_STEAL, stopped))


def _stolen_s() -> float:
    """Over all cores. Only Linux counts it."""
    return float(getattr(psutil.cpu_times(), "steal", 0.0))
