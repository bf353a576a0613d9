"""Intervals, against SciPy and statsmodels."""

import numpy as np
import pytest
from scipy import special, stats

from doppler_engine.tasks.intervals import Mean, beta_cdf, t_quantile


def estimate(values, clusters=None, weights=None, is_share=False):
    mean = Mean(is_share=is_share)
    for n, value in enumerate(values):
        mean.add(float(value), None if clusters is None else int(clusters[n]), 1 if weights is None else weights[n])
    return mean.estimate()


@pytest.mark.parametrize(("right", "count"), [(0, 12), (12, 12), (3, 6), (1, 1), (37, 200), (1, 5000)])
def test_a_share_has_wilsons_interval(right, count):
    found = estimate([1] * right + [0] * (count - right), is_share=True)
    assert found.interval == pytest.approx(stats.binomtest(right, count).proportion_ci(method="wilson"), abs=1e-12)
    assert found.interval[0] <= found.mean <= found.interval[1]


@pytest.mark.parametrize("count", [2, 3, 30, 2000])
def test_a_mean_has_students_interval(count):
    values = np.random.default_rng(count).normal(1e4, 1, count)
    found = estimate(values)
    assert found.stderr == pytest.approx(stats.sem(values), rel=1e-9)
    assert found.interval == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()), abs=1e-8)


def test_one_question_gives_a_mean_no_interval():
    assert estimate([0.3]) == (0.3, None, None)
    assert estimate([0.3, 0.5], clusters=[7, 7]) == (0.4, None, None)


@pytest.mark.oracle
def test_clusters_and_weights_have_the_robust_error():
    from statsmodels.regression.linear_model import WLS

    random = np.random.default_rng(0)
    clusters, weights = random.integers(9, size=80), random.integers(1, 40, size=80)
    values = random.normal(size=9)[clusters] + random.normal(size=80)
    fit = WLS(values, np.ones(80), weights).fit(cov_type="cluster", cov_kwds={"groups": clusters}, use_t=True)
    found = estimate(values, clusters, weights)
    assert [found.mean, found.stderr, *found.interval] == pytest.approx([*fit.params, *fit.bse, *fit.conf_int()[0]])


def test_a_clustered_share_is_covered_where_a_plain_interval_is_not():
    random, clusters = np.random.default_rng(1), np.repeat(np.arange(12), 10)
    covered = {"clustered": 0, "plain": 0}
    for _ in range(400):
        values = random.random(120) < random.beta(0.6, 1.4, 12)[clusters]
        for name, given in (("clustered", clusters), ("plain", None)):
            low, high = estimate(values, given, is_share=True).interval
            covered[name] += low <= 0.3 <= high
    assert covered["plain"] / 400 < 0.8 < 0.93 < covered["clustered"] / 400


@pytest.mark.parametrize("freedom", [1, 2, 5, 99, 100_000])
@pytest.mark.parametrize("level", [0.8, 0.975, 1 - 1e-6])
def test_t_quantiles(level, freedom):
    assert t_quantile(level, freedom) == pytest.approx(stats.t.ppf(level, freedom), rel=1e-7)


@pytest.mark.parametrize(("a", "b"), [(1, 1), (6, 1), (3, 9), (0.5, 40), (50_100, 49_900), (700, 300)])
def test_the_incomplete_beta_function(a, b):
    assert beta_cdf(0.5, a, b) == pytest.approx(special.betainc(a, b, 0.5), rel=1e-8, abs=0)
