"""A setting that is ignored or cut short gets a warning that names it."""

import pytest

from tests.ranks import train_on_ranks
from tests.tiny import events, tiny_config, tiny_job

CASES = [
    ("optim.wsd_decay_steps", {"optim.schedule": "wsd", "optim.wsd_decay_steps": 19}),
    ("", {"optim.schedule": "wsd", "optim.wsd_decay_steps": 18}),
    ("optim.loss_scale.window", {"optim.loss_scale.window": 5}),
    ("", {"optim.loss_scale.window": 5, "train.precision": "fp16"}),
    ("optim.min_lr", {"optim.schedule": "constant", "optim.min_lr": 1e-5}),
    ("optim.warmup_steps", {"optim.warmup_steps": 21}),
    ("optim.warmup_fraction", {"optim.warmup_steps": 20, "optim.warmup_fraction": 0.5, "optim.decay_steps": 100}),
    ("optim.hold_steps", {"optim.hold_steps": 18}),
    ("optim.decay_steps", {"optim.decay_steps": 2}),
    ("optim.decay_steps", {"optim.decay_steps": 21}),
    ("", {"optim.decay_steps": 15, "optim.hold_steps": 3}),
    ("train.steps", {"train.samples": 80}),
    ("train.samples", {"train.samples": 168}),
    ("", {"train.samples": 167}),
    ("train.rampup", {"train.rampup": [8, 1, 10]}),
    ("train.rampup", {"train.rampup": [2, 2, 1000]}),
    ("", {"train.rampup": [2, 2, 20]}),
    ("train.skip_steps", {"train.skip_steps": [3, 21]}),
    ("train.guard.spike", {"train.guard.spike": "skip"}),
    ("train.guard.rollback_steps", {"train.guard.max_rollbacks": 0, "train.guard.rollback_steps": 3}),
    ("layout.sequence_parallel", {"layout.sequence_parallel": True}),
    ("run.eval_at", {"run.eval_at": [21]}),
    ("run.eval_every", {"run.eval_every": 5, "data.split": "1"}),
    ("run.profile", {"run.profile": [19, 21]}),
    ("", {"run.profile": [19, 20], "run.eval_at": [20], "train.skip_steps": [20]}),
]


@pytest.mark.parametrize(("key", "settings"), CASES)
def test_only_the_idle_key_is_named(corpus, key, settings):
    assert [warning.split()[0] for warning in tiny_job(corpus, "gpt", **settings).warnings] == key.split()


def test_a_run_records_them_as_warnings(corpus, tmp_path):
    settings = {"optim.schedule": "wsd", "optim.wsd_decay_steps": 50, "optim.loss_scale.initial": 8, "train.steps": 10}
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, **settings))
    found = [(event["level"], event["message"].split()[0]) for event in events(tmp_path, "settings")]
    assert found == [("warning", "optim.loss_scale.initial"), ("warning", "optim.wsd_decay_steps")]
