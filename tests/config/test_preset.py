"""What `preset: fast` chooses, and that what the user writes wins."""

import pickle
from dataclasses import replace
from unittest import mock

import pytest

from raymega import run_experiment
from raymega.cli.demo import _choose_config
from raymega.config.architecture import Architecture
from raymega.config.check import check
from raymega.config.decode import encode, flatten
from raymega.config.idle import idle_settings
from raymega.config.load import dump_config, load_config
from raymega.config.schema import BertTask, Config, ModelConfig, OptimConfig
from raymega.config.styles import STYLES
from raymega.errors import ConfigError
from tests.ranks import train_on_ranks
from tests.tiny import dotted, kind_of_style, tiny_config

KINDS = ["gpt", "bert", "t5", "ul2"]


def fast(kind="gpt", **overrides):
    return load_config({"preset": "fast", "task": {"kind": kind}, "data": {"paths": "corpus"}}, dotted(overrides))


@pytest.mark.parametrize("kind", KINDS)
def test_every_key_that_it_chooses_gives_way_even_to_the_default(kind):
    defaults = flatten(encode(load_config({"task": {"kind": kind}})))
    for key in fast(kind).preset.chosen:
        config = fast(kind, **{key: defaults[key]})
        assert flatten(encode(config))[key] == defaults[key], key
        assert flatten(encode(load_config(config, ["train.seed=2"])))[key] == defaults[key], key


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"optim__kind": "adamw"},
        {"optim__kind": "adamw", "optim__warmup_steps": 7},
        {"optim__schedule": "cosine"},
        {"optim__schedule": "constant", "optim__warmup_fraction": 0.1},
        {"optim__wsd_decay_steps": 30},
        {"optim__muon__scale_mode": "spectral"},
        {"model__positions": "learned"},
        {"model__tied_head": True, "model__norm_placement": "sandwich"},
        {"data__seq_len": 8},
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_its_choices_suit_the_keys_that_are_written(kind, written):
    if kind == "bert" and "model__positions" in written:
        written = written | {"model__style": "bert"}
    config = fast(kind, **written)
    check(config)
    assert not idle_settings(config, 200, validates=True)


@pytest.mark.parametrize("style", STYLES)
def test_a_named_style_keeps_its_block_and_a_tied_head_starts_small(style):
    kind = kind_of_style(style)
    arch = Architecture.of(fast(kind, model__style=style), 100)
    plain = Architecture.of(load_config({"task": {"kind": kind}, "model": {"style": style}}), 100)
    differing = {key for key, value in vars(arch).items() if value != getattr(plain, key)}
    assert differing <= {"dropout", "attention_dropout", "init_std", "embedding_init_std", "zero_init"}
    assert arch.resolved("embedding_init_std") == (arch.init_std if arch.tied_head else 1)


def test_the_rates_follow_the_width_and_the_batch_also_in_a_later_override():
    narrow = fast(model__hidden_size=128)
    wide = fast(model__hidden_size=2048)
    assert wide.optim.lr == narrow.optim.lr
    assert wide.optim.lr_factors.matrix == narrow.optim.lr_factors.matrix / 2
    assert wide.optim.lr_factors.head == narrow.optim.lr_factors.head / 4
    assert fast(train__global_batch=4).optim.lr == fast(train__global_batch=16).optim.lr / 2
    assert load_config(pickle.loads(pickle.dumps(narrow)), ["model.hidden_size=2048"]) == wide
    assert load_config(replace(narrow, model=replace(narrow.model, hidden_size=2048))) == wide
    assert load_config(fast("bert"), ["task.kind=gpt"]) == fast("gpt")
    assert load_config(narrow, ["preset=null"]).optim == OptimConfig()


def test_a_value_that_was_replaced_in_python_wins():
    config = fast()
    changed = replace(config, optim=replace(config.optim, lr=2e-3))
    assert load_config(changed, ["train.global_batch=2"]).optim.lr == 2e-3


def test_a_section_that_was_replaced_in_python_keeps_the_preset_or_is_refused():
    bert = fast("bert")
    assert load_config(replace(bert, model=ModelConfig(hidden_size=64))) == fast("bert", model__hidden_size=64)
    paired = replace(bert, task=replace(bert.task, sentence_task="order"))
    assert load_config(paired) == fast("bert", task__sentence_task="order")
    with pytest.raises(ConfigError, match=r"task.\w+ is back at its default"):
        load_config(replace(bert, task=BertTask(max_ngram=1)))


def test_a_script_takes_a_file_and_a_preset(tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text("data: {paths: corpus}")
    monkeypatch.setattr("sys.argv", ["script.py", str(tmp_path / "job.yaml"), "preset=fast"])
    with mock.patch("raymega.cli.script.train") as train:
        run_experiment(Config())
    assert train.call_args.args[0] == fast("bert")


@pytest.mark.parametrize("kind", KINDS)
def test_a_written_config_has_the_values_and_no_preset(kind, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_config(fast(kind)))
    stored = load_config(tmp_path / "job.yaml", ["train.global_batch=1"])
    assert stored.preset is None
    assert stored.optim == fast(kind).optim
    assert getattr(stored.task, "sentence_task", "none") == "none"
    with pytest.raises(ConfigError, match="writes every key"):
        load_config(tmp_path / "job.yaml", ["preset=fast"])


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ({"preset": "fsat"}, [], "preset must be fast"),
        ({"preset": "fast"}, ["task.kind=squad"], "not for squad"),
        ({"preset": "fast"}, ["model.init_from=gpt2"], "trains from scratch"),
        ({"preset": "fast"}, ["optim.kind=lamb"], "not for optim.kind=lamb"),
        (Config(preset="fast"), [], "cannot be added to a Config"),
        ({"preset": "fast", "model": ModelConfig()}, [], "cannot be added to a Config"),
        (Config(), ["preset=fast"], "cannot be added to a Config"),
    ],
)
def test_what_it_cannot_serve_is_refused(source, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source, overrides)


def test_the_demo_takes_the_preset_where_it_can(corpus, tmp_path):
    def optimizer(*overrides):
        return _choose_config([f"run.dir={tmp_path}", *overrides]).optim.kind

    assert optimizer() == optimizer("task.kind=gpt", "model.hidden_size=64") == "muon"
    assert optimizer("optim.lr=0.03", "preset=fast") == "muon"
    for override in ("optim.lr=1e-3", "model.norm_placement=post", "task.kind=squad", "preset=null"):
        assert optimizer(override) == "adamw"
    train_on_ranks(1, tiny_config(corpus, run_dir=tmp_path, train__steps=1))
    assert optimizer() == "adamw"
