"""The minutes of the traces that a fleet need not hold: the user's windows, and those above a percentile."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.units import parse_seconds
from migload.common.wording import duration
from migload.load.schedules.replay import Replay
from migload.load.schedules.schedule import on_its_own
from migload.planning.demand.peaks import MINUTE_S, loads_of
from migload.planning.format.rules import Rules
from migload.readers.traffic.recording import RateCurve, clock
from migload.results.records import Mask
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload

# Dates are shown to the second, so a window that reaches no further into a minute leaves it in.
_SLACK_S = 1.0


def replays_of(scenario: Scenario, workloads: Sequence[Workload]) -> list[Replay]:
    loads = (on_its_own(scenario.workloads, workload) for workload in workloads)
    return [Replay(load) for load in loads if load.arrivals.trace]


def minute_edges_s(scenario: Scenario) -> Floats:
    """Of the traces as they are played. The last minute takes in any seconds that are left."""
    span_s = max((replay.length_s for replay in replays_of(scenario, scenario.workloads)), default=MINUTE_S)
    return np.append(MINUTE_S * np.arange(max(1, math.floor(span_s / MINUTE_S + 1e-6))), span_s)


def time_text(scenario: Scenario, at_s: float) -> str:
    """A time of the run, as a date if the longest trace has dates."""
    longest = max(replays_of(scenario, scenario.workloads), key=lambda replay: replay.length_s)
    return longest.date(at_s) or f"{clock(at_s)} into the trace"


def by_minute(load: RateCurve, edges_s: Floats, width_s: float = MINUTE_S) -> Floats:
    """Each minute's rate, or the highest over its parts of this width."""
    parts = round(MINUTE_S / width_s) if np.diff(load.times_s).min() < MINUTE_S - 1e-3 else 1
    steps_s, rates = np.diff(edges_s) / parts, np.zeros(len(edges_s) - 1)
    for part in range(parts):
        starts_s = edges_s[:-1] + part * steps_s
        rates = np.maximum(rates, (load.at(starts_s + steps_s) - load.at(starts_s)) / steps_s)
    return rates


def skipped_minutes(scenario: Scenario, rules: Rules, model: str) -> Mask:
    """Empty where nothing is left out. They go by the model, so that it is the same for any pools."""
    workloads = [workload for workload in scenario.workloads if workload.model == model]
    if not (rules.leave_out or rules.percentile) or not (replays := replays_of(scenario, workloads)):
        return np.zeros(0, bool)
    edges_s = minute_edges_s(scenario)
    skipped = np.zeros(len(edges_s) - 1, bool)
    for window in rules.leave_out:
        skipped |= _minutes_in(window, replays, edges_s)
    if skipped.all():
        raise BadInput(f"--leave-out leaves no minute of the traffic of '{model}'. Give a shorter window.")
    if rules.percentile:
        rates = by_minute(loads_of(scenario, workloads, edges_s[-1]).work, edges_s)
        most = np.percentile(rates[~skipped], rules.percentile, method="inverted_cdf")
        skipped |= rates > most * (1 + 1e-6)
    return skipped


def check_windows(scenario: Scenario, rules: Rules) -> None:
    if not (rules.leave_out or rules.percentile):
        return
    if not (replays := replays_of(scenario, scenario.workloads)):
        flag = "--leave-out" if rules.leave_out else "--percentile"
        raise BadInput(f"{flag} is about the minutes of a trace, and no workload has one. Remove it.")
    for window in rules.leave_out:
        if not _minutes_in(window, replays, minute_edges_s(scenario)).any():
            first = replays[0]
            start_s = first.delay_s / first.speed * (not first.repeats)
            raise BadInput(
                f"--leave-out '{window}' is outside the traces. {first.trace.file.name} is played for "
                f"{duration(first.length_s - start_s)}, as {window_text(first, start_s, first.length_s)}."
            )


def window_text(replay: Replay, start_s: float, end_s: float) -> str:
    """Two times of the run, as --leave-out takes them."""
    times_s = (start_s, end_s - 1e-4 / replay.speed)
    return "..".join(replay.date(at_s) or clock(max(0, replay.file_time_s(at_s))) for at_s in times_s)


def _minutes_in(window: str, replays: Sequence[Replay], edges_s: Floats) -> Mask:
    """Those that any of these traces plays a part of the window in."""
    inside = np.zeros(len(edges_s) - 1, bool)
    for replay in replays:
        low_s, high_s = _file_times_s(window, replay)
        low_s, high_s = max(low_s, replay.trace.start), min(high_s, replay.end_s)
        slack_s, starts_s = min(_SLACK_S, (high_s - low_s) / 4), replay.file_times_s(edges_s[:-1])
        ends_s = starts_s + np.diff(edges_s) * replay.speed
        inside |= (ends_s > low_s + slack_s) & (starts_s < high_s - slack_s) & (low_s < high_s)
    return inside


def _file_times_s(window: str, replay: Replay) -> tuple[float, float]:
    """Since the file's first row."""
    first, _, last = (text.strip() for text in window.upper().replace(" UTC", "Z").partition(".."))
    try:
        start, end = _moment(first), _moment(last, _moment(first))
    except ValueError:
        raise BadInput(
            f"--leave-out '{window}' is not a window. Write it like '2025-03-04 14:00..14:10', or with times "
            "since the trace's first row, like 1d14h..1d14h10m."
        ) from None
    start_s, end_s = (_since_first_row_s(moment, window, replay) for moment in (start, end))
    if end_s <= start_s:
        raise BadInput(f"--leave-out '{window}' must end after it starts. Write it as FROM..TO.")
    return start_s, end_s


def _moment(text: str, start: datetime | float | None = None) -> datetime | float:
    """An end may be only a time of day, and has the zone of its start unless it names one."""
    with suppress(BadInput):
        return parse_seconds(text)
    if not isinstance(start, datetime):
        return datetime.fromisoformat(text)
    if text[2:3] != ":":
        end = datetime.fromisoformat(text)
        return end.replace(tzinfo=end.tzinfo or start.tzinfo)
    of_day = time.fromisoformat(text)
    end = datetime.combine(start.date(), of_day, of_day.tzinfo or start.tzinfo)
    return end + timedelta(days=of_day.replace(tzinfo=None) < start.time())


def _since_first_row_s(moment: datetime | float, window: str, replay: Replay) -> float:
    if not isinstance(moment, datetime):
        return moment
    name = replay.trace.file.name
    if not (began := replay.recording.began):
        raise BadInput(f"{name} has no dates. Give --leave-out times since its first row, like 14h..14h10m.")
    if moment.tzinfo and not began.tzinfo:
        raise BadInput(f"The dates of {name} have no time zone. Write --leave-out '{window}' without one.")
    return (moment.replace(tzinfo=moment.tzinfo or began.tzinfo) - began).total_seconds()
