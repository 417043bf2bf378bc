"""A token server's row of a profile, from what its clients saw."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.extras import PLANNING, require
from migload.common.wording import percent, plural
from migload.load.outcomes import NEVER
from migload.profiles.requests import SeenRequests
from migload.profiles.rows import FIT_ERRORS, ProfileRow
from migload.profiles.token_report import GOOD_FIT
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit_coverage import OTHER_LENGTHS, Coverage, check_settings, is_out_of_order
from migload.simulation.tokens.fit_replay import ObservedLoad
from migload.simulation.tokens.fit_search import Search, best_of, cheapest

_LEAST_REQUESTS = 20
# Something that the records do not show is believed only if it takes away this much of the loss.
_CONVINCING = 0.3
# Past these, a fit is refused: the mean error of a percentile, and the doubt about the time of its work.
_WORST_ERROR = 0.4
_WORST_DOUBT = 0.3
_SLOWER = 1.02
_PARTS = 8
# The times that depend least on waiting come first.
_BY_SPEED = ("tpot", "latency", "ttft")
# A longer start that all prompts share is the traffic's own, and no chat template's.
_LONGEST_TEMPLATE = 64


def fit_row(
    runs: Sequence[SeenRequests],
    columns: dict[str, Any],
    shared_prefix: int | None = 0,
    *,
    whole: bool = True,
) -> ProfileRow:
    """`columns` are the row's own, with the engine's settings. Without `steps_ahead`, the fit finds it.

    Where the server did not count its cache hits, prompts share `shared_prefix` tokens. With None the fit
    finds how many. Unless the runs are `whole`, requests may have come after the last ones in them.
    """
    require("Fitting a token server", *PLANNING)
    runs = [run for run in runs if run.timed.any()]
    if (count := sum(int(run.timed.sum()) for run in runs)) < _LEAST_REQUESTS:
        raise BadInput(
            f"{plural(count, 'answered request')} cannot settle a server's times. Give {_LEAST_REQUESTS} at "
            "the least, and better some hundreds: one at a time, and then as many at once as it takes."
        )
    limits = EngineLimits.of(ProfileRow(**columns, step_ms=1))
    coverage = Coverage.of(runs, limits)
    check_settings(runs, limits, coverage)
    unknown = columns.get("steps_ahead") is None and limits.engine == "vllm"
    engines = [limits._replace(steps_ahead=ahead) for ahead in (0, 1)] if unknown else [limits]
    notes = [columns.get("note", "")]
    search = best_of(ObservedLoad.sampled(runs), engines, shared_prefix or 0)
    if shared_prefix is None and limits.prefix_cache and any(NEVER in run.cached_tokens for run in runs):
        search = _with_hidden_prefix(search, engines)
        if search.prefix:
            notes.append(
                f"Its times show that about {search.prefix:,} tokens of each prompt came from the prefix "
                "cache, so they were not counted as work. To simulate such traffic, give its workload "
                f"`shared_prefix: {search.prefix}`."
            )
    if not whole:
        earlier = list(map(_before_the_end, runs))
        search, cut = _if_cut_short(search, engines, earlier)
        if cut:
            runs = earlier
            notes.append(
                "The last answers were slower than these requests explain, as if more had come after them, "
                "so their ends were left out of the fit."
            )
    search, replay = search.settled(), ObservedLoad(runs)
    seen, played = replay.seen, replay.times_s(search.limits, search.times, search.prefix)
    errors = _errors(replay, played)
    doubt, far_doubt = _doubts(search, coverage)
    if limits.engine == "vllm" and is_out_of_order(runs):
        doubt = max(doubt, _WORST_DOUBT)
        notes.append(
            "Later requests got their first token before earlier ones, as on several replicas, so it may be "
            "far too hopeful and has a wide range. Give each replica's requests apart."
        )
    notes.append(_missed(errors))
    if coverage.is_light(limits):
        notes.append(
            f"It had at most {coverage.seen_batch} requests at once, so far more are a guess, with a wide "
            "range. Add a load with as many as it is to take."
        )
    fitted = {
        "steps_ahead": search.limits.steps_ahead,
        "template_tokens": _template_tokens(runs),
        "fit_error": min(1.0, float(np.hypot(doubt, _misfit(replay, played)))),
        "far_error": min(1.0, far_doubt),
        "seen_mean_prompt": round(np.mean(seen.prompt_tokens / seen.texts)),
        "seen_mean_output": round(np.mean(seen.output_tokens)),
        "note": " ".join(filter(None, notes)),
    }
    return ProfileRow(**columns | search.times._asdict() | coverage._asdict() | errors | fitted)


def error_at(row: ProfileRow, prompt: float, output: float) -> float:
    """The doubt of a fit for requests of these mean lengths. It grows as they leave the fitted ones."""
    if not row.seen_mean_prompt:
        return row.fit_error or 0
    longer = (prompt + output) / (row.seen_mean_prompt + (row.seen_mean_output or 0))
    shorter = min(OTHER_LENGTHS, row.seen_mean_prompt / max(1, prompt))
    distance = (max(1, longer, shorter) - 1) / (OTHER_LENGTHS - 1)
    return min(1.0, math.hypot(row.fit_error or 0, distance * (row.far_error or 0)))


def slowness(row: ProfileRow, runs: Sequence[SeenRequests]) -> float:
    """How many times as long as the row says the server's work took in these runs."""
    if not (runs := [run for run in runs if run.timed.any()]):
        return 1.0
    return Search(ObservedLoad.sampled(runs), EngineLimits.of(row)).slowness(StepTimes.of(row))


def _template_tokens(runs: Sequence[SeenRequests]) -> int | None:
    """What nine in ten prompts found in the cache. The first in a slot finds nothing."""
    cached = np.concatenate([run.cached_tokens[run.timed] for run in runs])
    least = int(np.quantile(cached, 0.1, method="lower"))
    return least if 0 < least <= _LONGEST_TEMPLATE else None


def _before_the_end(run: SeenRequests) -> SeenRequests:
    """With only the times that no later request could have changed. It would wait for every first token."""
    return replace(run, end_timed=run.done_s <= np.fmin(run.first_s, run.done_s).max())


def _with_hidden_prefix(search: Search, engines: Sequence[EngineLimits]) -> Search:
    """Whatever else the second search finds is offered to the first, so that only the prefix is judged."""
    other = best_of(search.replay, engines, None)
    search = cheapest(search, replace(other, shared_prefix=0).descended())
    found = other.prefix > _LONGEST_TEMPLATE and other.loss < (1 - _CONVINCING) * search.loss
    return other if found else search


def _if_cut_short(
    search: Search, engines: Sequence[EngineLimits], earlier: Sequence[SeenRequests]
) -> tuple[Search, bool]:
    """The fit to `earlier`, if it is far better there, and the later answers were slower than it says."""
    other = best_of(ObservedLoad.sampled(earlier), engines, search.prefix)
    search = cheapest(search, other.on(search.replay).descended())
    played = search.replay.times_s(other.limits, other.times, other.prefix)
    slower = np.nanmean(search.replay.seen.times_s()["latency"] / played["latency"]) > _SLOWER
    cut = bool(slower) and other.loss < (1 - _CONVINCING) * search.on(other.replay).loss
    return other if cut else search, cut


def _errors(replay: ObservedLoad, played: dict[str, Floats]) -> dict[str, float]:
    """Of the percentiles of all runs together, as shares."""
    errors = {}
    for metric, seen_s in replay.seen.times_s().items():
        if not (rows := seen_s > 0).any():
            continue
        ratios = np.sort(played[metric][rows]) / np.sort(seen_s[rows])
        # One percentile may lie between two kinds of request, so all of them judge the fit.
        if not (off := np.expm1(np.abs(np.log(ratios)).mean())) <= _WORST_ERROR:
            raise BadInput(
                f"No engine with these settings gives these times: the best is {percent(off, 0)} off in "
                f"{metric}. Check the settings, and that these are all the requests of one server, from an "
                "idle start."
            )
        for level in (50, 99):
            errors[FIT_ERRORS[metric, level]] = float(ratios[math.ceil(len(ratios) * level / 100) - 1] - 1)
    return errors


def _missed(errors: dict[str, float]) -> str:
    for (metric, level), column in FIT_ERRORS.items():
        if abs(error := errors.get(column, 0)) > GOOD_FIT[level]:
            return (
                f"The fit misses the P{level} of {metric} in its own runs by {error:+.0%}, and "
                "predictions may too. Check the engine's settings, or measure for longer on a quiet machine."
            )
    return ""


def _doubts(search: Search, coverage: Coverage) -> tuple[float, float]:
    """What the data leaves open about the time of the work that it covers, and at worst of other lengths."""
    covered = coverage.probes(search.replay.seen)
    probes = covered + coverage.far_probes(search.replay.seen)
    doubts = search.doubts(lambda times: np.array([probe.took_s(search.limits, times) for probe in probes]))
    near, far = np.split(doubts, [len(covered)])
    if (doubt := float(np.sqrt(np.mean(near**2)))) > _WORST_DOUBT:
        work = covered[near.argmax()].work
        raise BadInput(f"These requests do not settle how long the server takes for {work}. Add such a load.")
    return doubt, float(far.max())


def _misfit(replay: ObservedLoad, played: dict[str, Floats]) -> float:
    """How far the fitted speed lies from that of each part of the runs. Waiting would magnify it."""
    seen = replay.seen.times_s()
    metric = next(name for name in _BY_SPEED if (seen[name] > 0).sum() >= _PARTS)
    rows = np.flatnonzero(seen[metric] > 0)
    rows = rows[np.argsort(replay.seen.at_s[rows])]
    parts = np.array_split(np.log(played[metric][rows] / seen[metric][rows]), _PARTS)
    return float(np.sqrt(np.mean([np.median(part) ** 2 for part in parts])))
