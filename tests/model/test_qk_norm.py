"""QK-norm: gains that all heads share, and so that every rank of a tensor-parallel group has a part in."""

import pytest
import torch
import transformers as hf

import raymega
from raymega.engine.engine import Engine
from raymega.errors import CheckpointError, ConfigError
from raymega.parallel.mesh import Mesh
from raymega.weights.names import names_of, to_theirs
from tests.gradients import assert_same_step, gradients
from tests.model.test_transformers import reference_loss
from tests.ranks import train_on_ranks
from tests.tiny import tiny_config, tiny_job

LLAMA = {"model__style": "llama", "model__num_kv_heads": 2}
QWEN3_NAMES = {
    **names_of("llama"),
    "blocks.#.attention.query_norm": "model.layers.#.self_attn.q_norm",
    "blocks.#.attention.key_norm": "model.layers.#.self_attn.k_norm",
}


def test_loss_and_gradients_are_qwen3s(corpus):
    job = tiny_job(corpus, "gpt", model__qk_norm=True, train__precision="fp32", **LLAMA)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": job.arch.vocab_size, "intermediate_size": job.arch.ffn_size, "head_dim": 8}
    theirs = hf.Qwen3ForCausalLM(hf.Qwen3Config(**shape, **sizes, rms_norm_eps=1e-5, tie_word_embeddings=False))
    engine, generator = Engine(job, Mesh()), torch.Generator().manual_seed(0)
    counterparts = {shard.name: theirs.get_parameter(to_theirs(shard.name, QWEN3_NAMES)) for shard in engine.shards}
    for shard in engine.shards:
        ours = shard.slice_of(shard.weight).data.normal_(shard.spec.mean, 0.15, generator=generator)
        counterparts[shard.name].data.copy_(ours)
    assert raymega.plan(job.config).parameters == theirs.num_parameters()

    measured = engine.forward_backward(engine.splitter.load(job.data.train, range(8)))
    loss = reference_loss(theirs, job.data.train.samples(range(8)))
    loss.backward()
    assert measured.loss == pytest.approx(loss.item(), abs=1e-5)
    for shard in engine.shards:
        torch.testing.assert_close(shard.slice_of(shard.grad).data, counterparts[shard.name].grad, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "kind", "layout", "settings"),
    [
        (2, "gpt", {"tensor": 2}, LLAMA),
        (4, "bert", {"tensor": 2, "sequence_parallel": True, "zero": 3}, {}),
        (4, "ul2", {"tensor": 2, "pipeline": 2, "recompute": "full"}, {}),
    ],
)
def test_gradients_equal_one_process(corpus, size, kind, layout, settings):
    alone = gradients(tiny_job(corpus, kind, model__qk_norm=True, **settings))
    assert alone[1]["blocks.0.attention.query_norm.weight"].abs().min() > 0
    split = gradients(tiny_job(corpus, kind, model__qk_norm=True, layout=layout, **settings), size)
    assert_same_step(alone, split, 1e-12)


def test_the_plan_counts_its_parameters_and_activations(corpus):
    without, with_norm = (raymega.plan(tiny_config(corpus, "gpt", model__qk_norm=on, **LLAMA)) for on in (False, True))
    assert with_norm.parameters - without.parameters == 2 * 2 * 8  # layers x (queries, keys) x head size
    assert with_norm.cost.memory.activations > without.cost.memory.activations


def test_it_is_neither_dropped_from_an_export_nor_added_to_trained_weights(corpus, tmp_path):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "run", model__qk_norm=True, train__steps=1, **LLAMA))
    with pytest.raises(CheckpointError, match=r"no exact equivalent.*key_norm"):
        raymega.export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ConfigError, match=r"model\.qk_norm=False, but"):
        tiny_job(corpus, "gpt", model__init_from=str(tmp_path / "run"), model__qk_norm=False)
