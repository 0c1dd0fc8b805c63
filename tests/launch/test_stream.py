"""Ray Data's readers give the samples of their steps, however slow they are and wherever the run stands."""

import asyncio
import pickle
import shutil
import threading
import time
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import ray
from ray.data import DataContext
from ray.data._internal.execution import streaming_executor

from raymega.data.batch import BatchSplitter
from raymega.engine.feed import StepData
from raymega.job.progress import Progress
from raymega.launch.protocol import RequestBatches
from raymega.launch.rank import feed
from raymega.launch.ray import spare
from raymega.launch.ray.data import configure_worker
from raymega.launch.ray.serialization import pickle_for_workers
from raymega.launch.ray.spare import Seat, share_of_spare
from raymega.launch.ray.step_queue import StepQueue
from raymega.launch.worker import stream as stream_module
from raymega.launch.worker.stream import BatchStream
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
        if min(indices) < self.first + 16:
            time.sleep(1)  # the readers of later steps overtake this one
        return self.inner.samples(indices)


def contents(batches):
    return [(batch.indices, batch.stream.ids.tolist(), batch.fields["labels"].tolist()) for batch in batches]


@pytest.fixture
def start_stream(ray_cluster, monkeypatch):
    """Play a worker in this process, and give its Ray Data back as it was."""
    executor = streaming_executor.StreamingExecutor
    monkeypatch.setattr(streaming_executor, "create_cluster_autoscaler", streaming_executor.create_cluster_autoscaler)
    monkeypatch.setattr(executor, "UPDATE_METRICS_INTERVAL_S", executor.UPDATE_METRICS_INTERVAL_S)
    before = DataContext.get_current().copy()
    configure_worker()

    def start(pickled_job, request):
        ours, theirs = Pipe()
        failures = []
        seat = Seat(ray.get_runtime_context().get_node_id(), 0, 1, 1)
        stream = BatchStream(pickled_job, Progress(), request, seat, theirs, failures.append)
        thread = threading.Thread(target=stream.add_readers, args=(request,), daemon=True)
        thread.start()
        return stream, ours, thread, failures

    yield start
    DataContext._set_current(before)


@pytest.mark.slow
def test_parallel_readers_give_each_step_once_and_keep_a_bounded_lead(start_stream, corpus):
    first = 100_000_000
    step = first // 8
    job = tiny_job(corpus, train__steps=step + 30)
    slow = replace(job, data=replace(job.data, train=SlowAtFirst(job.data.train, first)))
    request = RequestBatches(SPLITTER, step, first, job.last_step, readers=2, build_seconds=1.0)
    stream, batches, thread, failures = start_stream(pickle_for_workers(slow.for_workers()), request)

    def receive(count):
        found = []
        while len(found) < count and (batches.poll(0.1) or thread.is_alive()):
            found += [batches.recv()] if batches.poll() else []
        assert not failures
        return found

    found = receive(7)
    assert sorted(number for number, _ in found) == list(range(step + 2, step + 9))
    assert not batches.poll(1), "four claims for each reader is as far as they go"
    stream.advance(step + 22)
    found += receive(7)
    assert sorted(number for number, _ in found[7:]) == list(range(step + 24, step + 31)), "none that the rank passed"
    thread.join()
    assert not failures
    expected = dict(job.batches(step, first))
    for number, pickled in found:
        data = pickle.loads(pickled)
        assert (data.step, data.samples) == (number, expected[number])
        assert contents(data.batches) == contents(SPLITTER.load(job.data.train, data.samples))
    assert "AutoscalingCoordinator" not in [actor["name"] for actor in ray.util.list_named_actors(True)]


@pytest.mark.slow
def test_a_reader_refuses_a_shard_that_was_prepared_again(start_stream, corpus, tmp_path):
    own = shutil.copytree(corpus, tmp_path / "data")
    pickled_job = pickle_for_workers(tiny_job(own, train__steps=400).for_workers())
    inputs, out, vocabulary = (str(own / name) for name in ("text.txt", "sentences", "vocab.txt"))
    prepare(PrepareOptions(inputs=(inputs,), out=out, tokenizer=vocabulary, sentences=True, shuffle=True))
    _, batches, thread, failures = start_stream(pickled_job, RequestBatches(SPLITTER, 0, 0, 400, 1, 1.0))
    thread.join()
    assert "sentences.idx changed after the run opened it" in failures[0]
    assert not batches.poll()


@pytest.mark.parametrize(
    ("seconds", "tries"), [(1, [["own", "other"]] * 2 + [["own", "own"]]), (3600, [["own", "other"]] * 5)]
)
def test_readers_are_given_up_only_after_quick_failures_and_a_try_on_their_own_node(monkeypatch, seconds, tries):
    seen, failures = [], []

    def fail(reader, nodes):
        seen.append(nodes)
        raise RuntimeError("lost")

    monkeypatch.setattr(stream_module, "ray", MagicMock())
    monkeypatch.setattr(stream_module, "read", fail)
    monkeypatch.setattr(stream_module, "time", SimpleNamespace(monotonic=lambda: seconds * len(seen)))
    monkeypatch.setattr(spare, "available_resources_per_node", lambda: {"own": {}, "other": {"CPU": 1}})
    monkeypatch.setattr(spare, "_with_the_data", lambda nodes, _: nodes)
    request = RequestBatches(SPLITTER, 0, 0, 400, 2, 1.0)
    stream = BatchStream(b"", Progress(), request, Seat("own", 0, 1, 1), None, failures.append)
    for _ in range(5):
        stream.add_readers(request)
    assert seen == tries
    assert failures == ["lost"] * len(tries)


def test_a_closed_queue_ends_a_reader_that_waits():
    async def play():
        queue = StepQueue(0, 100)
        assert await queue.claim(3, 4) == range(4, 7)
        waiting = asyncio.ensure_future(queue.claim(3, 4))
        await asyncio.sleep(0)
        assert not waiting.done()
        await queue.close()
        assert not await waiting

    asyncio.run(play())


@pytest.mark.parametrize(("last_step", "readers"), [(1000, [5]), (20, [])])
def test_a_rank_that_is_short_of_data_asks_at_once_and_takes_batches_in_order(monkeypatch, last_step, readers):
    now = [0.0]
    monkeypatch.setattr(feed, "time", type("Clock", (), dict.fromkeys(("monotonic", "perf_counter"), lambda: now[0])))

    def load(splitter, samples):
        now[0] += 0.3
        return "built"

    ours, theirs = Pipe()
    for step in (7, 1, 5, 6):
        theirs.send((step, pickle.dumps(StepData(step, range(step, step + 1), SPLITTER, "streamed"))))
    sent = []
    steps = [(step, range(step, step + 1)) for step in range(2, 9)]
    taken = list(feed.StreamedFeed(sent.append, ours, last_step, lambda: 0.1)(load, lambda: SPLITTER, steps))
    assert [(data.step, data.samples) for data in taken] == steps
    assert [data.step for data in taken if data.batches == "streamed"] == [5, 6, 7]
    assert [message.readers for message in sent if isinstance(message, RequestBatches)] == readers


def test_batches_that_were_streamed_for_other_shares_are_built_again():
    ours, theirs = Pipe()
    theirs.send((1, pickle.dumps(StepData(1, range(8), SPLITTER, "streamed"))))
    unequal = replace(SPLITTER, shares=(3, 1))
    (data,) = feed.StreamedFeed([].append, ours, 1, lambda: 0.1)(lambda *_: "built", lambda: unequal, [(1, range(8))])
    assert (data.splitter, data.batches) == (unequal, "built")


def test_workers_share_out_the_spare_cpus_of_nodes_without_a_free_gpu():
    free = {"own": {"CPU": 5}, "head": {"CPU": 3}, "idle": {"CPU": 64, "GPU": 8}, "full": {}}
    assert [share_of_spare(free, Seat("own", index, 2, 2)) for index in (0, 1)] == [(2, ["head"] * 2), (2, ["head"])]
