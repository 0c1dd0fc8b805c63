from collections import Counter
from itertools import pairwise

import pytest

from raymega.data.shuffle import permute, permute_blocks
from raymega.keys import derive


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 9, 17, 100, 257, 1025])
@pytest.mark.parametrize("block", [1, 2, 7, 2000])
def test_is_a_bijection(size, block):
    for key in map(derive, range(3)):
        assert sorted(permute_blocks(position, size, key, block) for position in range(size)) == list(range(size))


def test_every_slot_is_equally_likely_to_come_first():
    counts = Counter(permute(0, 7, derive(key)) for key in range(7000))
    assert all(880 < counts[slot] < 1120 for slot in range(7))


def test_neighbours_are_scattered_over_a_huge_range():
    size = 10**13 + 1
    assert len({permute(position, size, derive(1)) * 10 // size for position in range(100)}) == 10


def test_blocks_stay_together_and_change_with_the_key():
    orders = [[permute_blocks(position, 1003, derive(key), 10) for position in range(1003)] for key in range(2)]
    assert orders[0] != orders[1]
    for order in orders:
        jumps = [place for place, (a, b) in enumerate(pairwise(order), 1) if (b - a) % 1003 != 1]
        assert len(jumps) > 90 and all(place % 10 == 0 for place in jumps)
