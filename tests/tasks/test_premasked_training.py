"""The pre-norm BERT with LANS on pre-masked shards."""

import pytest

from tests.hdf5_shards import write_hdf5_shards
from tests.ranks import train_on_ranks
from tests.tiny import column, tiny_config


@pytest.mark.slow
def test_layouts_and_a_resize_change_nothing(corpus, tmp_path):
    vocab_size = write_hdf5_shards(str(corpus / "sentences"), tmp_path / "shards")
    settings = {"data": {"paths": str(tmp_path / "shards"), "seq_len": 24}, "model__vocab_size": vocab_size}
    settings |= {"model__style": "habana-bert", "optim__kind": "lans", "optim__eps": 1e-6, "train__steps": 12}
    train_on_ranks(1, tiny_config(corpus, "bert", tmp_path / "one", **settings))
    for stop, size, tensor in [(6, 4, 2), (12, 3, 1)]:
        config = tiny_config(
            corpus, "bert", tmp_path / "many", run__stop_at_step=stop, layout__tensor=tensor, **settings
        )
        train_on_ranks(size, config)
    assert column(tmp_path / "many") == pytest.approx(column(tmp_path / "one"), abs=1e-9, rel=0)
