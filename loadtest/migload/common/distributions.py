"""The beta and t distributions, which are all that a load test would need of scipy's 140 MB."""

import itertools
import math
from statistics import NormalDist

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def beta_cdf(a: float, b: float, x: float) -> float:
    if not 0 < x < 1:
        return float(x >= 1)
    return math.exp(_logs(a, b, x, 1 - x)[0])


def beta_quantile(a: float, b: float, share: float) -> float:
    return 1 / (1 + math.exp(-_log_odds(a, b, share)))


def t_quantile(freedom: float, share: float) -> float:
    if share == 0.5:
        return 0.0
    log_odds = _log_odds(freedom / 2, 0.5, 2 * min(share, 1 - share))
    return math.copysign(math.sqrt(freedom) * math.exp(-log_odds / 2), share - 0.5)


def _log_odds(a: float, b: float, share: float) -> float:
    """Of the beta's quantile. The CDF is log-concave in them, so Newton's method converges from anywhere."""
    if share > 0.5:
        return -_log_odds(b, a, 1 - share)
    spread = math.sqrt(1 / a + 1 / b)
    log_odds, step = math.log(a / b) + NormalDist().inv_cdf(share) * spread, math.inf
    # What a step leaves is about its square.
    while abs(step) > 1e-6 * spread:
        log_cdf, log_density = _logs(a, b, 1 / (1 + math.exp(-log_odds)), 1 / (1 + math.exp(log_odds)))
        step = (log_cdf - math.log(share)) * math.exp(log_cdf - log_density)
        log_odds -= step
    return log_odds


def _logs(a: float, b: float, x: float, y: float) -> tuple[float, float]:
    """Of the beta's CDF at x, and of its density over the log odds. `y` is 1 - x, with digits of its own."""
    total, short = a + b, a * y - b * x
    # Taken about the mean, since the gamma functions of large counts would cancel each other's digits.
    log_density = (
        a * (math.log1p(-short / a) if short < a / 2 else math.log(total * x / a))
        + b * (math.log1p(short / b) if -short < b / 2 else math.log(total * y / b))
        + math.log(a * b / (math.tau * total)) / 2
        + (_stirling_error(total) - _stirling_error(a) - _stirling_error(b))
    )
    if short >= 0:
        return log_density - math.log(_fraction(a, b, x, short)), log_density
    return math.log1p(-math.exp(log_density) / _fraction(b, a, y, -short)), log_density


def _fraction(a: float, b: float, x: float, short: float) -> float:
    """DiDonato and Morris's continued fraction for an x below the mean, by Lentz's method."""
    value = upper = a * (short + 1) / (a + 1)
    lower = 0.0
    for n in itertools.count(1):
        width = a + 2 * n - 1
        part = n * (b - n) * x / width
        numerator = part * (a + n - 1) * (a + b + n - 1) * x / width
        denominator = n + part + (a + n) * (short + 1 + n * (2 - x)) / (width + 2)
        upper, lower = denominator + numerator / upper, 1 / (denominator + numerator * lower)
        value *= upper * lower
        if not abs(upper * lower - 1) > 1e-13:
            break
    return value


def _stirling_error(z: float) -> float:
    """The logarithm of the gamma function, less Stirling's formula for it."""
    if z < 15:
        return math.lgamma(z) - (z - 0.5) * math.log(z) + z - math.log(math.tau) / 2
    return sum(factor / z ** (2 * n + 1) for n, factor in enumerate(_STIRLING))
