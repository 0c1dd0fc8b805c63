from collections import Counter

import numpy as np
import pytest

from raymega.keys import Draws, derive
from raymega.tasks.bert.data import fit_pair
from raymega.tasks.bert.masking import Masker

MASKER = Masker(mask_prob=0.15, max_predictions=76, max_ngram=3, mask_id=4, vocab_size=1000)


def streams(count):
    return (Draws().start(derive(key)) for key in range(count))


def test_whole_words_fill_the_budget():
    word_of = np.repeat(np.arange(60), [1, 1, 3, 1, 2] * 12)
    for draws in streams(100):
        chosen = MASKER.choose(np.diff(word_of, prepend=-1) > 0, 15, draws)
        assert len(chosen) == 15
        assert chosen == np.isin(word_of, word_of[chosen]).nonzero()[0].tolist()


def test_runs_of_n_words_come_in_proportion_to_one_over_n():
    runs = Counter()
    for draws in streams(40):
        chosen = np.array(MASKER.choose(np.ones(20_000, bool), 150, draws))
        runs.update(map(len, np.split(chosen, (np.diff(chosen) > 1).nonzero()[0] + 1)))
    assert [runs[n] / runs.total() for n in (1, 2, 3)] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)


def test_text_without_word_boundaries_is_still_masked():
    assert len(MASKER.choose(np.arange(100) == 0, 15, Draws())) == 15


def test_eighty_ten_ten():
    shown = np.array(MASKER.hide([2000] * 50_000, Draws().start(1)))
    assert [np.mean(shown == 4), np.mean(shown == 2000)] == pytest.approx([0.8, 0.1], abs=0.005)
    assert len(set(shown[shown < 2000].tolist())) > 980 and shown[shown < 2000].max() < 1000


def test_a_pair_shrinks_as_if_token_by_token_from_the_longer():
    for first, second, limit in np.ndindex(12, 12, 12):
        first, second, limit = first + 1, second + 1, limit + 2
        fitted = fit_pair(range(first), range(second), limit, (0.0, 0.999))
        while first + second > limit:
            first, second = (first - 1, second) if first > second else (first, second - 1)
        assert tuple(map(len, fitted)) == (first, second)
