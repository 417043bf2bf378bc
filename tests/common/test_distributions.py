import numpy as np
import pytest
from scipy.special import betainc, betaincinv, stdtrit

from migload.common.distributions import beta_cdf, beta_quantile, t_quantile

SHARES = (1e-9, 1e-4, 0.025 / 12, 0.025, 0.3, 0.7, 0.975, 1 - 1e-6)


def test_the_beta_distribution_is_scipys():
    rng = np.random.default_rng(0)
    counts = [
        (1 / 3, 1 / 3),
        (1, 1),
        (1, 5000),
        (5000, 1),
        (1 / 3, 1e8),
        *10 ** rng.uniform(-0.48, 8, (150, 2)),
    ]
    for a, b in counts:
        for share in SHARES:
            x = betaincinv(a, b, share)
            assert beta_quantile(a, b, share) == pytest.approx(x, rel=1e-8, abs=0), (a, b, share)
            assert beta_cdf(a, b, x) == pytest.approx(betainc(a, b, x), rel=1e-8, abs=0), (a, b, share)
    assert [beta_cdf(2, 3, x) for x in (0, 1)] == [0, 1]
    assert [beta_cdf(1e7, 1e7, x) for x in (0.1, 0.9)] == [0, 1]


def test_counts_far_beyond_any_run_give_the_normal_limit():
    a, b = 1e14, 99e14
    deviation = (0.01 * 0.99 / (a + b)) ** 0.5
    assert (beta_quantile(a, b, 0.975) - 0.01) / deviation == pytest.approx(1.959964, rel=1e-5)


def test_the_t_distribution_is_scipys():
    for freedom in (0.5, 1, 1.3, 2, 7, 30, 1e3, 1e6, 1e12):
        for share in (*SHARES, 0.499, 0.5):
            assert t_quantile(freedom, share) == pytest.approx(stdtrit(freedom, share), rel=1e-8)
