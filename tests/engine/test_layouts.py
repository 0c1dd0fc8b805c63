"""The layout changes nothing that is learned."""

import pytest

from raymega.data.batch import BatchSplitter
from tests.faulty import LopsidedBert
from tests.gradients import assert_same_step, gradients
from tests.interpreter import interpreted
from tests.ranks import train_on_ranks
from tests.tiny import column, events, tiny_config, tiny_job

LAYOUTS = {
    "micro-batch 1, full recompute": (1, {"layout__micro_batch": 1, "layout__recompute": "full"}),
    "tensor 2": (2, {"layout__tensor": 2, "layout__recompute": "selective"}),
    "data 3": (3, {"layout__micro_batch": 2}),
    "tensor 2 x data 2": (4, {"layout__tensor": 2, "layout__micro_batch": 3, "layout__recompute": "full"}),
}


@pytest.fixture(scope="module", params=["bert", "gpt"])
def baseline(request, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("baseline")
    train_on_ranks(1, tiny_config(corpus, request.param, run, run__eval_every=7))
    return request.param, run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_twenty_steps_with_dropout_give_the_same_losses(corpus, baseline, layout, tmp_path):
    (kind, expected), (size, settings) = baseline, LAYOUTS[layout]
    train_on_ranks(size, tiny_config(corpus, kind, tmp_path, run__eval_every=7, **settings))
    assert len(column(tmp_path)) == 20
    assert column(tmp_path)[-1] < column(tmp_path)[0]
    for key in ("loss", "grad_norm", "valid_loss", "tokens", "lr"):
        assert column(tmp_path, key) == pytest.approx(column(expected, key), abs=1e-9, rel=0)


TRITON_LAYOUTS = {
    "bert": (4, {"layout__tensor": 2, "layout__recompute": "full"}),
    "gpt": (4, {"layout__tensor": 2, "layout__sequence_parallel": True, "layout__pipeline": 2}),
    "t5": (4, {"layout__tensor": 2, "layout__zero": 3}),
}


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("kind", TRITON_LAYOUTS)
def test_tritons_kernels_with_dropout_give_the_same_losses(corpus, kind, tmp_path):
    size, layout = TRITON_LAYOUTS[kind]
    common = {"layout__kernels": "triton", "model__num_heads": 2, "train__steps": 2, "train__global_batch": 3}
    common |= {"model__dropout": 0.1, "model__attention_dropout": 0.1, "run__eval_samples": 1}
    train_on_ranks(1, tiny_config(corpus, kind, tmp_path / "one", **common))
    train_on_ranks(size, tiny_config(corpus, kind, tmp_path / "many", layout__micro_batch=1, **common, **layout))
    for run in ("one", "many"):
        assert events(tmp_path / run, "start")[0]["kernels"]["attention"] == "triton"
    assert len(column(tmp_path / "many")) == 2
    for key in ("loss", "grad_norm", "valid_loss"):
        assert column(tmp_path / "many", key) == pytest.approx(column(tmp_path / "one", key), abs=1e-9, rel=0)


def test_more_replicas_than_samples_leaves_some_idle_and_says_so(corpus, tmp_path):
    for size in (1, 3):
        train_on_ranks(size, tiny_config(corpus, "bert", tmp_path / str(size), train__global_batch=2, train__steps=3))
    assert column(tmp_path / "3") == pytest.approx(column(tmp_path / "1"), abs=1e-9, rel=0)
    assert "leaves 1 of them idle" in events(tmp_path / "3", "start")[0]["message"]


@pytest.mark.parametrize(("batch", "micro_batch", "replicas"), [*((8, 4, n) for n in (1, 2, 3, 5, 11)), (2080, 10, 96)])
def test_the_global_batch_is_exact_for_any_number_of_replicas(batch, micro_batch, replicas):
    samples = range(10**12, 10**12 + batch)
    cuts = [BatchSplitter(replica, replicas, micro_batch).cut(samples) for replica in range(replicas)]
    assert [index for parts in cuts for part in parts for index in part] == list(samples)
    assert len({len(parts) for parts in cuts}) == 1
    assert max(len(part) for parts in cuts for part in parts) <= micro_batch


@pytest.mark.parametrize(("size", "micro_batch"), [(1, 1), (1, 4), (2, 1)])
def test_unequal_target_counts_weigh_the_same_however_the_batch_is_cut(corpus, size, micro_batch):
    whole = tiny_job(corpus, task=LopsidedBert(pairs=True))
    assert [sample.counts["lm"] for sample in whole.data.train.samples(range(3))] == [0, 3, 6]
    cut = tiny_job(corpus, task=LopsidedBert(pairs=True), layout__micro_batch=micro_batch)
    assert_same_step(gradients(whole), gradients(cut, size), 1e-12)


@pytest.mark.parametrize(
    ("tensor", "kind", "settings"),
    [
        (2, "gpt", {"model__vocab_size": 50257}),
        (4, "bert", {"model__vocab_size": 50257, "model__style": "bert"}),
        (2, "gpt", {"model__style": "llama", "model__num_kv_heads": 2}),
        (3, "bert", {"model__hidden_size": 24, "model__num_heads": 3, "task__sentence_task": "none"}),
    ],
)
def test_tensor_parallel_gradients_equal_one_process(corpus, tensor, kind, settings):
    split = gradients(tiny_job(corpus, kind, layout__tensor=tensor, **settings), tensor)
    assert_same_step(gradients(tiny_job(corpus, kind, **settings)), split, 1e-12)


def test_sharding_does_not_change_half_precision_arithmetic(corpus):
    job = tiny_job(corpus, train__precision="bf16", layout__micro_batch=2)
    assert_same_step(gradients(job), gradients(job, 2), 1e-6)
