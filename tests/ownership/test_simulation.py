"""A short version of the model-based test. `python -m tests.ownership.simulation` runs any number of sequences."""

import pytest

from raymega.storage.paths import storage_path
from tests.ownership.simulation import simulate


def test_the_last_checkpoint_and_its_record_survive_on_a_disk(corpus, tmp_path):
    seen = simulate(corpus, {seed: storage_path(tmp_path / str(seed)) for seed in range(100)})
    assert all(seen[what] > 20 for what in ("commits", "takeovers", "kill", "failure", "LostFolder"))


@pytest.mark.slow
def test_the_last_checkpoint_and_its_record_survive_in_a_bucket(corpus, bucket):
    seen = simulate(corpus, {seed: bucket / f"run{seed}" for seed in range(10)})
    assert all(seen[what] for what in ("commits", "takeovers", "kill", "failure", "LostFolder"))
