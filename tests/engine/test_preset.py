"""Runs with `preset: fast`, and the settings that it is made of."""

import math

import pytest
import torch
import transformers as hf

import raymega
from raymega.config.decode import encode
from raymega.config.schema import OptimConfig
from raymega.config.validation import validation_settings
from raymega.engine.engine import Engine
from raymega.job.job import plan_job
from raymega.optim.schedule import learning_rate
from raymega.parallel.mesh import Mesh
from raymega.reporting.counting import loss_by_counting
from raymega.verify.miniature import shrink
from tests.hdf5_shards import write_hdf5_shards
from tests.ranks import on_ranks, train_on_ranks
from tests.tiny import column, preset_config, tiny_job
from tests.weights.stock import job_from, started


@pytest.mark.parametrize(
    ("kind", "settings", "class_name"),
    [
        ("gpt", {}, "Qwen3ForCausalLM"),
        ("bert", {}, "ModernBertForMaskedLM"),
        ("bert", {"task__sentence_task": "order"}, "MegatronBertForPreTraining"),
        ("t5", {}, "T5ForConditionalGeneration"),
        ("ul2", {}, "T5ForConditionalGeneration"),
    ],
)
def test_it_exports_to_a_stock_class_with_the_same_logits(corpus, tmp_path, kind, settings, class_name):
    train_on_ranks(1, preset_config(corpus, kind, tmp_path / "run", train__steps=6, **settings))
    exported = raymega.export(tmp_path / "run", tmp_path / "out")
    assert exported.class_name == class_name
    assert exported.difference < 1e-5


def test_a_run_resumes_from_its_stored_config_and_from_the_file_with_the_preset(corpus, tmp_path):
    train_on_ranks(1, preset_config(corpus, "bert", tmp_path / "whole", train__steps=6))
    config = preset_config(corpus, "bert", tmp_path / "parts", train__steps=6)
    train_on_ranks(1, raymega.load_config(config, ["run.stop_at_step=2"]))
    stored = raymega.load_config(tmp_path / "parts/config.yaml", ["run.stop_at_step=4"])
    assert (stored.preset, stored.optim) == (None, config.optim)
    train_on_ranks(1, stored)
    train_on_ranks(1, config)
    assert column(tmp_path / "parts") == column(tmp_path / "whole")


def test_its_model_is_scored_and_fine_tuned_like_any_other(corpus, tmp_path):
    config = preset_config(corpus, "bert", tmp_path, train__steps=4)
    summary = train_on_ranks(1, config)

    def score(*overrides, **options):
        return on_ranks(1, _evaluate, str(tmp_path), overrides, options)[0]

    assert score() == pytest.approx(summary.metrics["valid_loss"], abs=1e-9)
    assert score(config=config) == pytest.approx(score(), abs=1e-9)
    assert score("task.mask_prob=0.4") != pytest.approx(score(), abs=1e-3)
    assert job_from(corpus, tmp_path, model__init_std=0.02).config.optim.kind == "adamw"


def _evaluate(run, overrides, options):
    return raymega.evaluate(run, overrides, **options)["loss"]


def test_bert_trains_on_more_masks_and_is_validated_on_the_usual_ones(corpus):
    fast, usual = plan_job(preset_config(corpus, "bert")), tiny_job(corpus, task__sentence_task="none")

    def targets(dataset):
        return [sample.fields["labels"].tolist() for sample in dataset.samples(range(10))]

    assert targets(fast.data.valid) == targets(usual.data.valid)
    assert sum(map(len, targets(fast.data.train))) > 1.8 * sum(map(len, targets(usual.data.train)))
    assert validation_settings(encode(fast.config), {}) == validation_settings(encode(usual.config), {})


def test_shards_that_are_already_masked_keep_their_masks(corpus, tmp_path):
    size = write_hdf5_shards(corpus / "sentences", tmp_path / "shards")
    settings = {"data__paths": str(tmp_path / "shards"), "data__format": "hdf5", "model__vocab_size": size}
    config = preset_config(corpus, "bert", tmp_path / "run", train__steps=2, data__split="949,50,1", **settings)
    assert train_on_ranks(1, config).finished
    assert plan_job(raymega.load_config(tmp_path / "run/config.yaml")).config.task.eval_mask_prob is None


def test_a_rate_meant_for_adamw_draws_a_warning(corpus):
    assert not any("warning" in note for note in plan_job(preset_config(corpus, "gpt")).data.notes)
    notes = plan_job(preset_config(corpus, "gpt", optim__lr=3e-4)).data.notes
    assert "optim.lr=0.0003 is far from 0.0122" in notes[1]


def test_verify_keeps_the_optimizer_of_the_full_size(corpus, tmp_path):
    config = preset_config(corpus, "gpt", train__global_batch=512)
    small = shrink(config, str(tmp_path), 4, {}).config
    assert (small.optim.muon, small.optim.lr_factors) == (config.optim.muon, config.optim.lr_factors)


def test_the_first_weights(corpus):
    job = plan_job(preset_config(corpus, "gpt"))
    engine = started(job)
    weights = {shard.name: shard.slice_of(shard.weight).data for shard in engine.shards}
    zeros = {name for name, weight in weights.items() if not weight.any()}
    last = {f"blocks.{layer}.{name}.weight" for layer in (0, 1) for name in ("attention.output", "mlp.down")}
    assert zeros == last | {"head.words.weight"}
    assert weights["embeddings.words.weight"].std() == pytest.approx(1, rel=0.05)
    assert weights["blocks.0.mlp.up.weight"].std() == pytest.approx(0.6 / 32**0.5, rel=0.05)
    totals = engine.forward_backward(engine.splitter.load(job.data.train, range(8)))
    assert totals.loss == pytest.approx(math.log(job.arch.vocab_size), abs=1e-12)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("kind", ["bert", "ul2"])
def test_a_factor_is_torchs_rate_for_a_group_of_parameters(corpus, kind, optimizer):
    factors = {"matrix": 2, "embedding": 3, "head": 5, "vector": 7}
    settings = {"optim__kind": optimizer, "optim__lr_factors": factors, "optim__weight_decay": 0.5}
    engine = Engine(tiny_job(corpus, kind, model__tied_head=False, optim__clip_grad=0, **settings), Mesh())
    engine.initialise()
    generator = torch.Generator().manual_seed(0)
    expected = {}
    for shard in engine.shards:
        shard.param.grad = torch.randn(shard.weight.shape, generator=generator, dtype=shard.weight.dtype)
        weight = shard.weight.clone()
        weight.grad = shard.grad.clone()
        group = "vector" if weight.dim() == 1 else _GROUPS[shard.name.partition(".")[0]]
        options = {"lr": 0.01 * factors[group], "weight_decay": 0 if group == "vector" else 0.5 / factors[group]}
        if optimizer == "muon" and group == "matrix":
            reference, tolerance = torch.optim.Muon([weight], adjust_lr_fn="match_rms_adamw", **options), 0.06
        else:
            reference, tolerance = torch.optim.AdamW([weight], **options), 1e-6
        reference.step()
        expected[shard.name] = weight, tolerance * (weight - shard.weight).norm()
    engine.update(0.01, 1, grad_norm=1)
    for shard in engine.shards:
        weight, tolerance = expected[shard.name]
        assert (shard.weight - weight).norm() < tolerance, shard.name


_GROUPS = {"blocks": "matrix", "decoder_blocks": "matrix", "head": "head"}
_GROUPS |= dict.fromkeys(("embeddings", "relative_bias", "decoder_relative_bias"), "embedding")


@pytest.mark.parametrize(("fraction", "warmup", "decay"), [(0.5, 0, 50), (0.25, 10, 25), (1, 10, 90)])
def test_a_decay_as_a_share_is_transformers_schedule(fraction, warmup, decay):
    optim = OptimConfig(lr=1, schedule="wsd", wsd_style="linear", wsd_decay_fraction=fraction, warmup_steps=warmup)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = hf.get_wsd_schedule(optimizer, warmup, decay, num_training_steps=100, decay_type="linear").lr_lambdas[0]
    assert [learning_rate(optim, step, 100) for step in range(100)] == pytest.approx(list(map(theirs, range(100))))


def test_it_beats_counting_which_beats_knowing_nothing(corpus, tmp_path):
    config = preset_config(corpus, "gpt", tmp_path, train__steps=30)
    job = plan_job(config)
    assert train_on_ranks(1, config).metrics["valid_loss"] < loss_by_counting(job) < math.log(job.arch.vocab_size) - 1
