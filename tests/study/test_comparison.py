import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtrail.study.comparison import Scores, compare


def scored(table):
    return [Scores(list(map(float, items)), "same", {}) for items in table]


def share_found_clear(gain, seed_spread, item_spread, trials=50):
    rng, found = np.random.default_rng(0), 0
    for _ in range(trials):
        lean = rng.normal(0, seed_spread, (3, 1)) + rng.choice([-1, 1], 120) * item_spread
        before, after = rng.random((3, 120)) < 0.4, rng.random((3, 120)) < 0.4 + gain + lean
        found += compare("", scored(before), scored(after)).is_clear
    return found / trials


@pytest.mark.parametrize(("seed_spread", "item_spread"), [(0.15, 0), (0, 0.4)])
def test_the_luck_of_seeds_or_of_items_is_seldom_taken_for_a_gain(seed_spread, item_spread):
    assert share_found_clear(0, seed_spread, item_spread) <= 0.08


def test_a_large_gain_is_found():
    assert share_found_clear(0.35, 0.02, 0, trials=20) >= 0.8


def test_a_few_items_that_all_agree_are_not_enough():
    assert [compare("", scored([[0] * n]), scored([[1] * n])).is_clear for n in (1, 4, 7)] == [
        False,
        False,
        True,
    ]


def test_many_distinct_scores_get_the_usual_interval():
    changes = np.random.default_rng(0).normal(0.1, 1, 100_003)
    low, high = compare("", scored([changes * 0]), scored([changes])).interval
    assert (low + high) / 2 == pytest.approx(changes.mean(), abs=1e-3)
    assert high - low == pytest.approx(2 * 1.96 / 100_003**0.5, rel=0.1)


@given(st.lists(st.lists(st.integers(0, 2), min_size=4, max_size=4), min_size=1, max_size=4))
def test_the_interval_holds_the_mean_change(table):
    result = compare("", scored(np.ones_like(table)), scored(table))
    assert (
        result.interval[0] <= result.gain == pytest.approx(np.mean(table) - 1)
        and result.gain <= result.interval[1]
    )
    assert result.is_identical == (np.array(table) == 1).all()
