"""Pipelines, sequence parallelism and every level of sharding give one process's run."""

from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from raymega.config.architecture import Architecture
from raymega.engine.engine import Engine
from raymega.model.spec.model import ModelSpec
from raymega.model.spec.stages import cut_stages
from tests.gradients import assert_same_step, gradients
from tests.ranks import mesh_for, on_ranks, train_on_ranks
from tests.tiny import column, preset_config, tiny_config, tiny_job

RUN = {"model__num_layers": 4, "train__steps": 10, "run__eval_every": 2}
ALL_THREE = {"layout": {"tensor": 2, "pipeline": 2, "sequence_parallel": True, "micro_batch": 2}}
# One run passes through them all, two steps in each, so each layout also loads another's checkpoint.
LAYOUTS = [
    (2, {"layout": {"pipeline": 2, "micro_batch": 2, "recompute": "full"}}),
    (3, {"layout": {"pipeline": 3, "micro_batch": 5}}),
    (2, {"layout": {"pipeline": 2, "interleave": 3, "micro_batch": 2}}),
    (8, ALL_THREE),
    (1, {}),
]


@pytest.mark.parametrize(
    ("make", "kind", "optimizer"),
    [
        (tiny_config, "bert", "lans"),
        (tiny_config, "gpt", "adamw"),
        (tiny_config, "ul2", "adamw"),
        (preset_config, "bert", "muon"),
        (preset_config, "gpt", "muon"),
        (preset_config, "ul2", "muon"),
    ],
)
def test_a_run_that_moves_through_every_layout_is_the_same_run(corpus, tmp_path, make, kind, optimizer):
    settings = RUN | {"optim__kind": optimizer}
    train_on_ranks(1, make(corpus, kind, tmp_path / "one", **settings))
    for number, (size, layout) in enumerate(LAYOUTS, 1):
        train_on_ranks(size, make(corpus, kind, tmp_path / "many", run__stop_at_step=2 * number, **settings, **layout))
    for key in ("loss", "grad_norm", "valid_loss", "tokens"):
        assert column(tmp_path / "many", key) == pytest.approx(column(tmp_path / "one", key), abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("size", "kind", "layout", "settings"),
    [
        (2, "gpt", {"zero": 0, "micro_batch": 2}, {}),
        (2, "ul2", {"zero": 3, "micro_batch": 2, "recompute": "full"}, {}),
        (4, "bert", {"zero": 2, "shard_size": 2, "micro_batch": 1}, {}),
        (4, "ul2", {"zero": 3, "pipeline": 2, "interleave": 3, "micro_batch": 1}, {"model__positions": "learned"}),
        (2, "gpt", {"pipeline": 2, "interleave": 2, "micro_batch": 8}, {"model__style": "llama"}),
        (2, "gpt", {"tensor": 2, "sequence_parallel": True}, {"task__eod_mask_loss": True}),
        (2, "bert", {"tensor": 2, "sequence_parallel": True}, {"model__style": "bert"}),
    ],
)
def test_gradients_equal_one_process(corpus, size, kind, layout, settings):
    ours = gradients(tiny_job(corpus, kind, layout=layout, **settings), size)
    assert_same_step(gradients(tiny_job(corpus, kind, **settings)), ours, 1e-12)


@pytest.mark.parametrize(
    ("size", "kind", "precision", "layout", "tolerance"),
    [
        (2, "ul2", "fp16", {"pipeline": 2}, 4e-3),
        (2, "bert", "bf16", {"pipeline": 2, "interleave": 2}, 3e-2),
        (2, "gpt", "bf16", {"zero": 3}, 3e-2),
    ],
)
def test_half_precision_is_near_one_process(corpus, size, kind, precision, layout, tolerance):
    ours = gradients(tiny_job(corpus, kind, train__precision=precision, layout=layout | {"micro_batch": 2}), size)
    assert_same_step(gradients(tiny_job(corpus, kind)), ours, tolerance)


def units_left_unfinished(job):
    """FSDP waits for a unit's reduction in `finalize_backward`. gloo needs no wait, so gradients cannot show a miss."""
    engine, original = Engine(job, mesh_for(job)), FSDPParamGroup.finalize_backward
    engine.initialise()
    with patch.object(FSDPParamGroup, "finalize_backward", autospec=True, side_effect=original) as finalize:
        engine.forward_backward(engine.splitter.load(job.data.train, range(8)))
    finished = {call.args[0].modules[0] for call in finalize.call_args_list}
    units = [module for module in engine.model.modules() if isinstance(module, FSDPModule)]
    assert units
    return [type(unit).__name__ for unit in units if unit not in finished]


def test_a_replicated_stage_that_holds_only_the_head_finishes_its_backward(corpus):
    settings = {"model__vocab_size": 4096, "layout": {"pipeline": 2, "micro_batch": 2}}
    job = tiny_job(corpus, "gpt", train__precision="bf16", **settings)
    assert len(cut_stages(job.config, job.spec)[-1]) == 1
    assert on_ranks(4, units_left_unfinished, job) == [[]] * 4
    assert_same_step(gradients(tiny_job(corpus, "gpt", model__vocab_size=4096)), gradients(job, 4), 3e-2)


def embeddings_after(job, steps):
    engine = Engine(job, mesh_for(job))
    engine.initialise()
    for step in range(steps):
        measured = engine.forward_backward(engine.splitter.load(job.data.train, range(8 * step, 8 * step + 8)))
        engine.update(1e-2, step + 1, measured.grad_norm)
    return next(shard.weight for shard in engine.shards if shard.name == "embeddings.words.weight")


def test_tied_embeddings_stay_bit_identical_across_stages(corpus):
    job = tiny_job(corpus, "ul2", train__precision="fp32", layout={"pipeline": 2, "micro_batch": 2})
    first_a, first_b, last_a, last_b = on_ranks(4, embeddings_after, job, 6)
    assert torch.equal(first_a, last_a) and torch.equal(first_b, last_b) and not torch.equal(first_a, first_b)


def test_stages_are_balanced_by_cost(corpus):
    config = tiny_config(corpus, "gpt", model__num_layers=10, model__hidden_size=1024, layout__pipeline=3)
    # With this vocabulary the head costs as much as four blocks.
    assert [len(stage) for stage in cut_stages(config, ModelSpec.of(config.task, Architecture.of(config, 50_257)))] in (
        [6, 5, 1],
        [6, 4, 2],
        [5, 5, 2],
    )
