import pytest

from raymega.data.blend import Blend, quotas
from tests.shared import golden

SIX = [0.005, 0.035, 0.03, 0.105, 0.177, 0.648]


@pytest.mark.parametrize("weights", [[1], [3, 1], SIX, [0, 0, 2, 0, 1e-3], [1, 0, 0, 0], list(range(1, 40))])
@pytest.mark.parametrize("first", [0, 10**13])
def test_each_source_continues_where_it_was_and_stays_near_its_share(weights, first):
    blend = Blend(weights)
    taken = blend.counts(first)
    for position in range(first, first + 500):
        source, index = blend.locate(position)
        assert index == taken[source] and weights[source] > 0
        taken[source] += 1
        assert taken == blend.counts(position + 1)
    assert all(abs(n - w / sum(weights) * (first + 500)) < 1.5 for n, w in zip(taken, weights, strict=True))


def test_a_period_holds_the_weights_exactly():
    assert Blend([7, 1, 300, 12, 5]).counts(3 * 325) == [21, 3, 900, 36, 15]


def test_scaling_the_weights_changes_nothing():
    blends = Blend([0.1, 0.3, 0.2]), Blend([1, 3, 2]), Blend([10.0, 30.0, 20.0])
    assert all(len({blend.locate(position) for blend in blends}) == 1 for position in range(100))


def test_counts_are_within_one_of_megatrons():
    case = golden("sample_index.json")["blend"][1]
    counts = Blend(case["weights"]).counts(2080)
    assert all(abs(a - b) <= 1 for a, b in zip(counts, case["counts_after_2080"], strict=True))


def test_quotas_follow_the_weights_as_far_as_the_sizes_allow():
    assert quotas([3, 1], [100, 100], 40) == [30, 10]
    assert quotas([2, 1, 1, 0], [4, 100, 100, 100], 40) == [4, 18, 18, 0]
    assert quotas([1, 1], [4, 5], 40) == [4, 5]
    assert sum(quotas([1, 1, 1], [9, 9, 9], 1)) == 1
