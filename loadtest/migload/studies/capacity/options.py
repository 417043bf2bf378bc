"""What the user asked of a study, and the checks that come before anything slow."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput
from migload.common.text import comma_list
from migload.common.units import parse_rate, parse_seconds
from migload.load.inputs.asks import Asks
from migload.load.schedules.schedule import own_length_s
from migload.results.sessions import session_s
from migload.run.options import RunOptions
from migload.scenario.chains import with_load
from migload.scenario.fields import MAX_RATE
from migload.scenario.schema import Scenario
from migload.studies.capacity.search import Limits
from migload.studies.digest import base_rates, is_steady, total_rps
from migload.studies.observe import shortest_s

_FEWEST_TRIALS = 3
_MOST_RATES = 200
_SHAPED_TRIALS = 8
# Enough for a dozen trials of streams, each with its warm-up and its drain.
_USUAL_ANSWERS = 80


@dataclass(frozen=True)
class SearchOptions:
    max_time_s: float | None = None
    """For the search on one layout."""
    max_rps: float | None = None
    target_rps: float | None = None
    price_per_hour: float | None = None
    interference: bool = False
    repeats: int = 1
    tune: bool = False
    profile: Path | None = None
    """Simulate from this profile, with no servers."""
    run: RunOptions = field(default_factory=RunOptions)
    resume: bool = False
    rates: tuple[float, ...] = ()
    """Totals to try in turn, in place of a search."""

    def __post_init__(self) -> None:
        amounts = {
            "--max-time": self.max_time_s,
            "--max-rate": self.max_rps,
            "--target-rate": self.target_rps,
            "--price": self.price_per_hour,
        }
        for flag, amount in amounts.items():
            if amount is not None and not (math.isfinite(amount) and amount > 0):
                raise BadInput(f"{flag} must be above 0, not {amount:g}.")
        if self.rates and (self.max_time_s or self.max_rps):
            raise BadInput("--rates sets every trial, and -t its length. Remove --max-time and --max-rate.")


def search_options(
    max_time: str | float | None,
    max_rate: str | float | None,
    target_rate: str | float | None,
    price: float | None,
    **flags: Any,
) -> SearchOptions:
    return SearchOptions(
        max_time_s=None if max_time is None else parse_seconds(max_time, bare_is_seconds=True),
        max_rps=None if max_rate is None else parse_rate(max_rate),
        target_rps=None if target_rate is None else parse_rate(target_rate),
        price_per_hour=price,
        **flags,
    )


def parse_rates(text: str) -> tuple[float, ...]:
    """`FIRST:LAST:STEP`, or a list."""
    if text.count(":") == 2:
        first, last, step = map(parse_rate, text.split(":"))
        steps = math.floor((last - first) / step + 1e-9) + 1 if step else 0
        rates = [round(first + step * at, 9) for at in range(min(steps, _MOST_RATES + 1))]
    else:
        rates = [] if ":" in text else sorted(set(map(parse_rate, comma_list(text))))
    if not rates or rates[0] <= 0 or rates[-1] > MAX_RATE:
        raise BadInput(f"Cannot read --rates {text}. Write FIRST:LAST:STEP, like 100:500:100, or 50,100,400.")
    if len(rates) > _MOST_RATES:
        raise BadInput(f"--rates {text} has over {_MOST_RATES} rates. Take larger steps.")
    return tuple(rates)


def search_limits(scenario: Scenario, options: SearchOptions, usual_time_s: float) -> Limits:
    """The limits of one search. A scenario that cannot be searched is refused."""
    if not options.rates and not any(workload.slo for workload in scenario.workloads):
        raise BadInput(
            "Capacity is the most traffic within an SLO. "
            "Give a workload one: `slo: {p99: 50ms}`, or `migload capacity --slo p99=50ms`."
        )
    if scenario.preemption:
        raise BadInput("A search needs servers that stay up. Remove 'preemption', or use `migload run`.")
    _check_shared_blocks(scenario)
    rates = base_rates(scenario).values()
    base_rps = total_rps(scenario)
    if not all(rates):
        raise BadInput("A workload sends nothing in the measured time. Lengthen 'duration'.")
    if is_steady(scenario):
        cycles_s = [workload.arrivals.burst_cycle_s for workload in scenario.workloads]
        trial_s, why = max([shortest_s(scenario.workloads), *cycles_s]), "to show a queue"
        if (sessions_s := max(session_s(w, scenario.seed) for w in scenario.workloads)) > trial_s:
            trial_s, why = sessions_s, "to hold whole sessions"
            usual_time_s = max(usual_time_s, _USUAL_ANSWERS * sessions_s / 2)
    elif length_s := own_length_s(scenario):
        trial_s, why = length_s, "to play the whole shape of the traffic"
    else:
        raise BadInput("Each trial plays the whole day of 'daily' arrivals. Set 'duration' to its period.")
    if options.rates:
        return Limits(base_rps, math.inf, trial_s, max_scale=options.rates[-1] / base_rps)
    usual_s = max(usual_time_s, _SHAPED_TRIALS * trial_s * options.repeats)
    budget_s = (options.max_time_s or usual_s) / options.repeats
    if budget_s < _FEWEST_TRIALS * trial_s:
        raise BadInput(
            f"A trial takes at least {trial_s:.4g} s {why}, and a search needs several. "
            f"Give --max-time {math.ceil(_FEWEST_TRIALS * trial_s * options.repeats)}s or more."
        )
    max_scale = min(options.max_rps or MAX_RATE, MAX_RATE) / base_rps
    return Limits(
        base_rps,
        budget_s,
        trial_s,
        start=min(1.0, max_scale),
        max_scale=max_scale,
        rarest_rps=min(rates),
        least_answers=0 if options.max_time_s else _USUAL_ANSWERS / options.repeats,
        strict=bool(options.max_time_s),
        simulated=options.profile is not None,
    )


def _check_shared_blocks(scenario: Scenario) -> None:
    for workload in (with_load(scenario.workloads, each) for each in scenario.workloads):
        trace = workload.arrivals.trace
        unsaid = trace and workload.streams_tokens and "scale" not in trace.model_fields_set
        if unsaid and Asks(workload, scenario.seed).blocks:
            raise BadInput(
                f"The prompts of the trace of '{workload.name}' share their starts by 'hash_ids', and more "
                "or fewer of them would share less. Give the trace `scale: time` to play the same prompts "
                "faster, or `scale: volume` to accept fewer hits in the cache."
            )


def on_long_answers(scenario: Scenario, options: SearchOptions) -> str:
    """It ends a sentence on how long a search takes."""
    open_ended = not options.max_time_s and any(workload.streams_tokens for workload in scenario.workloads)
    sessions = any(workload.turns for workload in scenario.workloads)
    times = f"{_USUAL_ANSWERS // 2 if sessions else _USUAL_ANSWERS} times the length"
    return (
        f", or {times} of {'a session' if sessions else 'an answer'} for each search if that is more"
        * open_ended
    )


def check_own_rate_allowed(limits: Limits) -> None:
    if limits.max_scale < 1:
        raise BadInput(
            f"This runs the scenario at its own {limits.base_rps:.6g} requests/s, which is over --max-rate. "
            "Raise that, or lower the rates."
        )
