"""A task that is passed to `train` must fit the config, and must stay what it was when the run began."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import raymega
from raymega.config.recipe import Change
from raymega.tasks.task import Bert, Denoising, Gpt, Squad
from raymega.toolkit import Datasets, Sample
from tests.ranks import train_on_ranks
from tests.tiny import column, tiny_config, tiny_job


class Counting:
    size = 100

    def samples(self, indices):
        rows = [(index + np.arange(9)) % 50 for index in indices]
        return [Sample(row[:-1], {"labels": row[1:]}, {"lm": 8}) for row in rows]


def with_own_data(base):
    @dataclass(frozen=True)
    class Mine(base):
        def load(self, config):
            return Datasets(Counting(), None, None, 50, None, {})

    return Mine(True) if base is Bert else Mine()


KINDS = {Bert: ["bert"], Gpt: ["gpt"], Denoising: ["t5", "ul2"], Squad: ["squad"]}
NETWORKS = {Bert: "encoder", Gpt: "decoder", Denoising: "encoder-decoder", Squad: "encoder"}


@pytest.mark.parametrize("base", KINDS)
@pytest.mark.parametrize("kind", ["bert", "gpt", "t5", "ul2", "squad"])
def test_a_subclass_needs_its_own_kind(corpus, base, kind):
    if kind in KINDS[base]:
        tiny_job(corpus, kind, task=with_own_data(base))
    else:
        with pytest.raises(raymega.UserError, match=f"Mine is a {base.__name__}.*set task.kind={KINDS[base][0]}"):
            tiny_job(corpus, kind, task=with_own_data(base))


@pytest.mark.parametrize("base", KINDS)
@pytest.mark.parametrize("network", ["encoder", "decoder", "encoder-decoder"])
def test_as_a_custom_task_it_needs_its_own_network(corpus, base, network):
    if network == NETWORKS[base]:
        tiny_job(corpus, "custom", task=with_own_data(base), task__network=network)
    else:
        with pytest.raises(raymega.UserError, match=f"set task.network={NETWORKS[base]}"):
            tiny_job(corpus, "custom", task=with_own_data(base), task__network=network)


@pytest.mark.parametrize(
    ("kind", "task", "message"),
    [
        ("gpt", Gpt, "not the class"),
        ("bert", Bert(pairs=False), "task.sentence_task=none"),
        ("custom", Bert(pairs=True), "set task.kind=bert"),
    ],
)
def test_other_misfits_are_refused(corpus, kind, task, message):
    with pytest.raises(raymega.UserError, match=message):
        tiny_job(corpus, kind, task=task)


@dataclass
class Tuned(Gpt):
    value: object = 1
    scratch: str = field(default="here", compare=False)


class Constructed(Gpt):
    def __init__(self, value):
        self.value, self.cache = value, None

    def load(self, config):
        self.cache = object()
        return super().load(config)


class Constant(Gpt):
    value = 1


class OtherConstant(Gpt):
    value = 2


def train(corpus, folder, task, step, **settings):
    return train_on_ranks(1, tiny_config(corpus, "gpt", folder, run__stop_at_step=step, **settings), task=task)


def test_a_resume_without_the_task_needs_consent(corpus, tmp_path):
    train(corpus, tmp_path, Tuned(1), 1)
    with pytest.raises(raymega.UserError, match=r"(?s)task\.fields: Tuned -> null.*run\.accept_changes"):
        train(corpus, tmp_path, None, 2)
    assert train(corpus, tmp_path, None, 2, run__accept_changes=True).step == 2


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        (Tuned(1), Tuned(1.0, scratch="elsewhere"), Tuned(2)),
        (Constructed(1), Constructed(1), Constructed(2)),
        (Constant(), Constant(), OtherConstant()),
    ],
)
def test_a_changed_field_is_refused(corpus, tmp_path, first, same, other):
    train(corpus, tmp_path, first, 1)
    with pytest.raises(raymega.UserError, match=r"task\.fields\.value: 1 -> "):
        train(corpus, tmp_path, other, 2, run__accept_changes=True)
    assert train(corpus, tmp_path, same, 2).step == 2
    assert raymega.inspect(tmp_path, step=1) == raymega.inspect(tmp_path, step=1, task=same)
    with pytest.raises(raymega.UserError, match=r"task\.fields"):
        raymega.inspect(tmp_path, step=1, task=other)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.arange(5000) * n,
        lambda n: Path(f"file-{n}"),
        lambda n: {"a", "b", str(n)},
        lambda n: {(1, 2): [object(), lambda: None, Tuned(n)]},
        lambda n: "long " * 100 + str(n),
    ],
)
def test_a_field_may_hold_anything(corpus, make):
    first, again, other = (tiny_job(corpus, "gpt", task=Tuned(make(n))).data.fingerprint for n in (1, 1, 2))
    assert first == again != other
    assert len(json.dumps(first)) < 1000


def test_a_run_stored_without_the_fields_resumes_and_then_keeps_them(corpus, tmp_path):
    train(corpus, tmp_path, None, 1)
    train(corpus, tmp_path, Tuned(5), 2)
    assert len(column(tmp_path)) == 2
    with pytest.raises(raymega.UserError, match=r"task\.fields\.value: 5 -> 6"):
        train(corpus, tmp_path, Tuned(6), 3)


def test_a_model_key_is_changeable_only_by_its_whole_name():
    assert all(Change(f"model.{key}", 0, 1).acceptable for key in ("dropout", "attention_dropout", "attention_kernel"))
    assert not any(Change(f"model.{key}", 0, 1).acceptable for key in ("attention_window", "dropout_kind"))
