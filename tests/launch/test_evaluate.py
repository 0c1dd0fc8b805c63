"""`raymega eval`."""

import json
import math

import pytest

import raymega
from raymega.cli.evaluate import evaluate
from raymega.errors import UserError
from tests.ranks import on_ranks, train_on_ranks
from tests.tiny import column, tiny_config


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = {"train__steps": 4, "run__eval_every": 2, "run__checkpoint_every": 2, "data__split": "6,2,2"}
    train_on_ranks(2, tiny_config(corpus, "ul2", folder, layout__tensor=2, **settings))
    return folder


@pytest.mark.slow
def test_the_command_repeats_the_runs_own_figure_on_one_worker(ray_cluster, run, capsys):
    evaluate(str(run), as_json=True)
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["step"], metrics["loss"]) == (4, pytest.approx(column(run, "valid_loss")[1], abs=1e-9))
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["lm_loss"]))
    assert not list((run / "eval").iterdir())


def test_any_checkpoint_split_and_layout(run):
    early = str(run / "checkpoints/step-000002")
    valid = on_ranks(3, raymega.evaluate, early)[0]
    assert valid["loss"] == pytest.approx(column(run, "valid_loss")[0], abs=1e-9)
    assert abs(on_ranks(1, raymega.evaluate, early, split="test")[0]["loss"] - valid["loss"]) > 1e-6


def test_missing_data_and_folders_are_named(run):
    with pytest.raises(UserError, match="no test data"):
        raymega.evaluate(str(run), ["data.split=8,2"], split="test")
    with pytest.raises(UserError, match="holds no checkpoint"):
        raymega.evaluate(str(run / "tokenizer"))
