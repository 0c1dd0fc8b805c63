"""Ray Data's readers give the samples of their steps, however slow they are and wherever the run stands."""

import pickle
import shutil
import time
from dataclasses import dataclass

import pytest

from raymega.data.batch import BatchSplitter
from raymega.launch.protocol import RequestBatches
from raymega.launch.ray.data import stream_windows
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare
from tests.tiny import tiny_job

SPLITTER = BatchSplitter(1, 2, 3)


@dataclass
class SlowAtFirst:
    inner: object
    first: int

    def samples(self, indices):
        assert min(indices) >= self.first, "the samples before the start must cost nothing"
        if min(indices) < self.first + 8:
            time.sleep(2)  # the readers of later steps would overtake this one
        return self.inner.samples(indices)


def contents(batches):
    return [(batch.indices, batch.stream.ids.tolist(), batch.fields["labels"].tolist()) for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("first", [100, 100_000_000])
def test_a_slowed_reader_changes_neither_order_nor_content(ray_cluster, corpus, first):
    step = first // 8
    job = tiny_job(corpus, train__steps=step + 40)
    streamed = stream_windows(job, SlowAtFirst(job.data.train, first), RequestBatches(SPLITTER, step, first))
    found = [pickle.loads(row) for window in streamed for row in window]
    assert [(data.step, data.samples) for data in found] == list(job.batches(step, first))
    for data in found:
        assert contents(data.batches) == contents(SPLITTER.load(job.data.train, data.samples))


def test_a_reader_refuses_a_shard_that_was_prepared_again(ray_cluster, corpus, tmp_path):
    own = shutil.copytree(corpus, tmp_path / "data")
    job = tiny_job(own, train__steps=40)
    streamed = stream_windows(job, job.data.train, RequestBatches(SPLITTER, 0, 0))
    next(streamed)
    inputs, out, vocabulary = (str(own / name) for name in ("text.txt", "sentences", "vocab.txt"))
    prepare(PrepareOptions(inputs=(inputs,), out=out, tokenizer=vocabulary, sentences=True, shuffle=True))
    with pytest.raises(Exception, match=r"sentences\.idx changed after the run opened it"):
        next(streamed)
