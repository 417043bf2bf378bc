"""Token servers whose step times are known, and what their clients would see."""

import numpy as np

from migload.load.outcomes import NEVER
from migload.profiles.requests import SeenRequests
from migload.simulation.luck import SLOW_END
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit import error_at
from migload.simulation.tokens.playing import TokenRequests, play

LIMITS = EngineLimits("vllm", 32, 2048, 40_000)
TIMES = StepTimes(12, 0.5, 0.08, 0.05, 1e-4, 4e-6, transit_ms=3, free_tokens=110)
_JITTER_S = 5e-4


def lengths(count, prompt, output, rng):
    """From a quarter of these to twice as many."""
    return [rng.integers(mean // 4, 2 * mean + 1, count) + bool(mean) for mean in (prompt, output)]


def poisson(count, rate, prompt=500, output=60, seed=0):
    rng = np.random.default_rng(seed)
    return TokenRequests(rng.exponential(1 / rate, count).cumsum(), *lengths(count, prompt, output, rng))


def closed(count, clients, prompt=500, output=60, seed=0):
    follows = np.arange(count) % (count // clients) > 0
    asked = lengths(count, prompt, output, np.random.default_rng(seed))
    return TokenRequests(np.full(count, 1e-3), *asked, follows=follows, most_cached=0)


def seen(requests, limits=LIMITS, times=TIMES):
    """A client's clock is a little off at each end."""
    answers, rng = play(limits, times, requests), np.random.default_rng(1)
    count = len(answers.at_s)
    prompts, outputs = (np.broadcast_to(n, count) for n in (requests.prompt_tokens, requests.output_tokens))
    sent_s, read_s = rng.uniform(0, _JITTER_S, (2, count))
    first_s = np.where(outputs > 0, answers.first_s + read_s, np.nan)
    timed = np.ones(count, bool)
    times_s = answers.at_s - sent_s, first_s, answers.done_s + read_s
    texts = np.broadcast_to(requests.texts, count)
    return SeenRequests(*times_s, prompts, texts, outputs, np.full(count, NEVER), timed, timed).in_order()


def columns(limits=LIMITS):
    place = {"model": "chat", "gpu_type": "a100-80gb", "slice": "1g.10gb", "origin": "made-up"}
    settings = {"max_batch_tokens": limits.max_batch_tokens, "kv_tokens": limits.kv_tokens}
    return place | settings | {"engine": limits.engine, "batch": limits.max_batch}


def prediction_errors(row, requests, limits=LIMITS, times=TIMES):
    """By metric, those of the row at P50 and P99, as shares."""
    truth = seen(requests, limits, times).times_s()
    ours = seen(requests, EngineLimits.of(row), StepTimes.of(row)).times_s()
    return {
        metric: np.nanpercentile(ours[metric], (50, 99)) / np.nanpercentile(true_s, (50, 99)) - 1
        for metric, true_s in truth.items()
        if (true_s > 0).any()
    }


def ranges_hold(row, requests, limits=LIMITS, times=TIMES):
    """For each metric at P50 and P99, whether the truth lies within what the row's doubt alone allows."""
    doubt = error_at(row, np.mean(requests.prompt_tokens), np.mean(requests.output_tokens))
    factor, fitted = np.exp(SLOW_END * doubt), StepTimes.of(row)
    fast, truth, slow = (
        np.nanpercentile(list(seen(requests, *engine).times_s().values()), (50, 99), axis=1)
        for engine in (
            (EngineLimits.of(row), fitted.slowed(1 / factor)),
            (limits, times),
            (EngineLimits.of(row), fitted.slowed(factor)),
        )
    )
    return (fast <= truth) & (truth <= slow)
