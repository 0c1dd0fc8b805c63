"""A rank that is slow but healthy keeps showing progress."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

from raymega.engine.engine import Engine
from raymega.engine.feed import build_batches, local_feed
from raymega.engine.loop import Loop
from raymega.job.messages import Heartbeat, Loaded, Metrics, Start
from raymega.job.progress import Progress
from raymega.parallel.mesh import Mesh
from raymega.parallel.parameters import ParamShard
from tests.ranks import train_on_ranks
from tests.tiny import tiny_config, tiny_job


def test_every_tensor_micro_batch_and_stretch_of_samples_is_a_sign_of_progress(corpus, tmp_path):
    settings = {"train__steps": 1, "train__global_batch": 3000, "layout__micro_batch": 250, "data__seq_len": 4}
    job, sent, built = tiny_job(corpus, "gpt", tmp_path, **settings), [], []
    real = job.data.train

    def samples(indices):
        built.append((len(indices), len(sent)))
        return real.samples(indices)

    job = replace(job, data=replace(job.data, train=SimpleNamespace(samples=samples)))
    link = SimpleNamespace(send=lambda message: sent.append(type(message)), pause_requested=lambda: False)
    loop = Loop(job, Start("0" * 8, Progress()), Mesh(), link, partial(build_batches, job))
    loop.run(local_feed)
    assert sent[: sent.index(Loaded)].count(Heartbeat) == len(loop.engine.shards)
    assert [size for size, _ in built] == [1000] * 3
    assert all(earlier < later for (_, earlier), (_, later) in pairwise(built))
    assert sent[built[-1][1] : sent.index(Metrics)].count(Heartbeat) == 12


def test_weights_that_will_be_loaded_are_not_drawn(corpus, tmp_path, monkeypatch):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "first", train__steps=1))
    drawn, draw = [], ParamShard.initialise
    monkeypatch.setattr(ParamShard, "initialise", lambda shard, seed: drawn.append(shard.name) or draw(shard, seed))
    job = tiny_job(corpus, "gpt", tmp_path / "second", model__init_from=str(tmp_path / "first"), data__seq_len=32)
    Engine(job, Mesh()).initialise()
    assert drawn == ["embeddings.positions.weight"]  # which gains rows
