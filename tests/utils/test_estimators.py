"""pass@k against brute force, and the intervals' coverage, exactly or by seeded simulation."""

import itertools
import math
from statistics import fmean

import numpy as np
import pytest

from headway.utils.estimators import difference_interval, ks_up_to, mean_interval, pass_at_k, t_quantile

TRIALS = 1000
ENOUGH = 0.925  # of 1000 trials at 95%, fewer happens by chance about once in 5000


def binomial(n, p):
    return [math.comb(n, count) * p**count * (1 - p) ** (n - count) for count in range(n + 1)]


def covers(interval, truth):
    return interval is None or interval.low <= truth <= interval.high


@pytest.mark.parametrize("samples", range(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_solved_reply(samples):
    for solved, k in itertools.product(range(samples + 1), range(1, samples + 1)):
        replies = [True] * solved + [False] * (samples - solved)
        assert pass_at_k(samples, solved, k) == pytest.approx(fmean(map(any, itertools.combinations(replies, k))))


@pytest.mark.parametrize(("samples", "k", "p"), [(8, 4, 0.1), (5, 5, 0.5), (1024, 512, 0.001)])
def test_pass_at_k_is_unbiased(samples, k, p):
    mean = sum(chance * pass_at_k(samples, solved, k) for solved, chance in enumerate(binomial(samples, p)))
    assert mean == pytest.approx(1 - (1 - p) ** k)


def test_k_doubles_and_ends_at_the_number_of_samples():
    assert [ks_up_to(n) for n in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 10, 200])
def test_t_quantile_cuts_off_two_and_a_half_percent(degrees):
    x = np.linspace(0, t_quantile(degrees), 20_001)
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(degrees * math.pi)
    density = scale * (1 + x**2 / degrees) ** (-(degrees + 1) / 2)
    assert np.trapezoid(density, x) == pytest.approx(0.475, abs=1e-4)


@pytest.mark.parametrize("prompts", [1, 2, 3, 5, 10, 30, 200])
def test_the_interval_of_right_or_wrong_covers_every_rate(prompts):
    intervals = [mean_interval([1] * n + [0] * (prompts - n), unit_range=True) for n in range(prompts + 1)]
    for p in np.linspace(0, 1, 201):
        assert sum(c for c, found in zip(binomial(prompts, p), intervals, strict=True) if covers(found, p)) > 0.94
    assert intervals[0].low == 0 < intervals[0].high
    assert intervals[-1].low < 1 == intervals[-1].high


def test_with_many_prompts_the_intervals_are_the_usual_ones():
    values = [1] * 600 + [0] * 1400
    margin = 1.96 * math.sqrt(0.3 * 0.7 / 2000)
    assert mean_interval(values, unit_range=True) == pytest.approx((0.3 - margin, 0.3 + margin), abs=1e-3)
    assert difference_interval(values, unit_range=True) == pytest.approx((0.3 - margin, 0.3 + margin), abs=1e-3)


@pytest.mark.parametrize("prompts", [3, 10, 60])
@pytest.mark.parametrize(("a", "b"), [(0.05, 2), (0.3, 0.3), (5, 5)])
def test_the_interval_covers_when_a_prompts_samples_go_together(prompts, a, b):
    random = np.random.default_rng(0)
    means = random.binomial(8, random.beta(a, b, (TRIALS, prompts))) / 8
    assert fmean(covers(mean_interval(row, unit_range=True), a / (a + b)) for row in means.tolist()) > ENOUGH


@pytest.mark.parametrize("prompts", [2, 4, 30])
def test_the_interval_covers_rewards_of_any_size(prompts):
    rewards = np.random.default_rng(0).normal(1803, 2, (TRIALS, prompts))
    intervals = [mean_interval(row, unit_range=False) for row in rewards.tolist()]
    assert fmean(interval.low <= 1803 <= interval.high for interval in intervals) > ENOUGH
    assert np.median([high - low for low, high in intervals]) < 30


def test_values_that_show_no_range_give_no_interval():
    assert mean_interval([], unit_range=True) is mean_interval([-2, -2], unit_range=False) is None
    assert difference_interval([], unit_range=True) is difference_interval([5], unit_range=False) is None


@pytest.mark.parametrize("prompts", [4, 12, 60])
@pytest.mark.parametrize(("samples", "gain"), [(1, 0), (1, 0.2), (8, 0), (8, 0.2)])
def test_the_paired_interval_covers_the_true_difference(prompts, samples, gain):
    random = np.random.default_rng(0)
    before = random.beta(0.5, 0.5, (TRIALS, prompts))
    after = before + gain * (1 - before)
    differences = (random.binomial(samples, after) - random.binomial(samples, before)) / samples
    found = [difference_interval(row, unit_range=True) for row in differences.tolist()]
    assert fmean(covers(interval, gain / 2) for interval in found) > ENOUGH


def test_a_small_gain_on_every_pair_counts_and_a_large_one_on_a_few_does_not():
    assert difference_interval([0.01] * 40, unit_range=True).low > 0
    assert difference_interval([1] * 10 + [0] * 90, unit_range=True).low > 0
    for few in ([1], [1] * 4, [1] * 3 + [0] * 97, [0] * 10):
        low, high = difference_interval(few, unit_range=True)
        assert -1 <= low < 0 < high <= 1
