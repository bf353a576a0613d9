"""Paired tests: against SciPy and statsmodels, and in seeded simulations."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from doppler_engine.experiments.significance import RESAMPLES, PerQuestion, against_best, holm, paired_test, sign_flip


def column(values):
    return PerQuestion(np.asarray(values, float), np.ones(len(values)))


def paired(a, b, clusters=None, is_share=True):
    return paired_test(column(a), column(b), clusters, is_share=is_share)


def flips(wins, losses, same):
    return [0] * wins + [1] * losses + [1] * same, [1] * wins + [0] * losses + [1] * same


@pytest.mark.oracle
@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 0), (6, 0), (3, 4), (2, 9), (30, 16), (5200, 4900), (400, 3)])
def test_right_and_wrong_get_the_exact_mcnemar_test_and_bonett_and_prices_interval(wins, losses):
    from statsmodels.stats.contingency_tables import mcnemar

    a, b = flips(wins, losses, 20)
    test = paired(a, b)
    assert (test.name, test.difference) == ("exact McNemar", pytest.approx((wins - losses) / len(a)))
    assert test.p_value == pytest.approx(mcnemar([[20, losses], [wins, 0]], exact=True).pvalue, rel=1e-8, abs=0)
    padded = stats.ttest_rel([*b, 1, 0], [*a, 0, 1]).confidence_interval()
    assert test.interval == pytest.approx(tuple(padded))
    assert test.interval[0] < test.difference < test.interval[1]


@pytest.mark.parametrize("count", [2, 7, 9, 12])
def test_a_few_questions_get_the_exact_permutation_test_and_the_paired_t_interval(count):
    a, b = np.random.default_rng(count).normal([[0], [0.7]], size=(2, count)).round(1)
    test = paired(a, b, is_share=False)
    exact = stats.permutation_test((b - a,), np.mean, permutation_type="samples", n_resamples=np.inf)
    assert test.p_value == pytest.approx(exact.pvalue)
    assert test.interval == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval()))


@pytest.mark.parametrize(("wins", "losses"), [(14, 6), (120, 90), (50, 48), (40, 15)])
def test_resampling_is_within_its_own_error_of_the_exact_answer(wins, losses):
    gaps = np.array([0.25] * wins + [-0.25] * losses + [0] * 10)
    exact = stats.binomtest(wins, wins + losses).pvalue
    assert sign_flip(gaps) == pytest.approx(exact, abs=4 * math.sqrt(exact * (1 - exact) / RESAMPLES))
    assert sign_flip(gaps) == sign_flip(-gaps[::-1])


def test_an_overwhelming_difference_outlasts_any_correction_and_is_not_overstated():
    assert stats.binomtest(150, 170).pvalue < sign_flip(np.array([0.5] * 150 + [-0.5] * 20)) < 1e-20


@pytest.mark.oracle
def test_clusters_flip_together_and_have_the_robust_interval():
    from statsmodels.regression.linear_model import OLS

    random, clusters = np.random.default_rng(3), np.repeat(np.arange(10), np.arange(1, 11))
    gaps = random.normal(0.5, 1, 10)[clusters] + random.normal(size=55)
    test = paired(np.zeros(55), gaps, clusters, is_share=False)
    fit = OLS(gaps, np.ones(55)).fit(cov_type="cluster", cov_kwds={"groups": clusters}, use_t=True)
    exact = stats.permutation_test((np.bincount(clusters, gaps),), np.sum, permutation_type="samples")
    assert [test.p_value, *test.interval] == pytest.approx([exact.pvalue, *fit.conf_int()[0]])


@pytest.mark.oracle
def test_holms_correction():
    from statsmodels.stats.multitest import multipletests

    p_values = [0.04, 0.001, 0.3, 0.012, 0.012]
    assert holm(p_values, 5) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert holm(p_values, 15) == pytest.approx(multipletests(p_values + [1] * 10, method="holm")[1][:5])


def test_five_questions_can_show_no_difference():
    assert paired(*flips(5, 0, 0)).detectable is None
    assert paired([0.5], [0.7], is_share=False) == (pytest.approx(0.2), None, 1, "paired permutation", None)


@pytest.mark.parametrize(("count", "discordant"), [(40, 0), (200, 0), (200, 40), (1000, 300)])
def test_the_detectable_difference_is_found_about_four_times_in_five(count, discordant):
    size = paired(*flips(discordant // 2, discordant // 2, count - discordant)).detectable
    share = max(discordant / count, size)
    draws = np.random.default_rng(0).multinomial(count, [(share + size) / 2, (share - size) / 2, 1 - share], 300)
    assert 0.72 < np.mean([paired(*flips(*draw)).p_value < 0.05 for draw in draws]) < 0.88


def rejected(trials, p_value):
    random = np.random.default_rng(2024)
    rate = np.mean([p_value(random) < 0.05 for _ in range(trials)])
    print(f"{rate:.2%} of {trials} rejected")
    return rate


def alike(random, configurations, questions, samples):
    """Equally good configurations, on questions of different difficulty."""
    return random.binomial(samples, random.beta(2, 2, questions), (configurations, questions)) / samples


@pytest.mark.thorough
@pytest.mark.parametrize(("questions", "samples"), [(30, 1), (500, 1), (12, 4), (60, 4)])
def test_with_no_true_difference_a_pair_is_seldom_told_apart(questions, samples):
    assert 0.01 < rejected(3000, lambda random: paired(*alike(random, 2, questions, samples)).p_value) <= 0.06


@pytest.mark.thorough
def test_with_no_true_difference_clusters_are_seldom_told_apart_though_their_questions_are():
    clusters = np.repeat(np.arange(20), np.arange(2, 22))

    def draw(random):
        return random.random((2, len(clusters))) < random.beta(2, 2, (2, 20))[:, clusters]

    assert 0.01 < rejected(3000, lambda random: paired(*draw(random), clusters).p_value) <= 0.06
    assert rejected(300, lambda random: paired(*draw(random)).p_value) > 0.2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("configurations", "questions", "samples", "trials"), [(3, 1000, 1, 2000), (16, 300, 1, 1000), (4, 40, 4, 2000)]
)
def test_with_no_true_difference_the_best_is_seldom_told_from_any_other(configurations, questions, samples, trials):
    def least(random):
        best, *others = map(column, sorted(alike(random, configurations, questions, samples), key=sum, reverse=True))
        return min(test.p_value for test in against_best(best, others, None, is_share=True))

    assert 0.005 < rejected(trials, least) <= 0.06


@pytest.mark.thorough
def test_a_correction_that_forgot_the_choice_of_the_best_would_reject_too_often():
    def least(random):
        best, *_, worst = sorted(alike(random, 16, 300, 1), key=sum, reverse=True)
        return paired(best, worst).p_value * 15

    assert rejected(1000, least) > 0.1


@pytest.mark.thorough
def test_the_interval_of_a_difference_covers_it():
    for count, (win, loss) in itertools.product((15, 100), [(0.02, 0), (0.3, 0.1), (0.6, 0.02)]):
        draws = np.random.default_rng(0).multinomial(count, [win, loss, 1 - win - loss], 1000)
        intervals = [paired(*flips(*draw)).interval for draw in draws]
        assert np.mean([low <= win - loss <= high for low, high in intervals]) > 0.93
