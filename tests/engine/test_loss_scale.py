"""fp16 with dynamic loss scaling."""

import pytest

from raymega.errors import TrainingError
from tests.faulty import Faulty
from tests.ranks import train_on_ranks
from tests.tiny import column, events, tiny_config

FP16 = {"train__precision": "fp16", "train__steps": 60, "optim__loss_scale__initial": 2**32}


def test_a_huge_first_scale_settles_with_one_message(corpus, tmp_path):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, **FP16))
    (message,) = [event["message"] for event in events(tmp_path, "guard") + events(tmp_path, "skip")]
    assert "loss scale settled" in message
    assert 5 < sum(column(tmp_path, "skipped")) < 25
    assert 2**10 <= column(tmp_path, "loss_scale")[-1] <= 2**24
    assert column(tmp_path)[-1] < column(tmp_path)[0] - 0.5


def test_overflow_on_one_rank_skips_on_all_and_ends_with_advice(corpus, tmp_path):
    with pytest.raises(TrainingError, match=r"10 steps in a row, up to step 43.*lowest fp16 loss scale.*bf16"):
        train_on_ranks(2, tiny_config(corpus, "gpt", tmp_path, **FP16), task=Faulty("overflow", range(100), rank=1))
    assert column(tmp_path, "skipped") == [1] * 42
    assert events(tmp_path, "end")[0]["status"] == "failed"
