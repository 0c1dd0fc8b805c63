"""Traces, the table of a step, MFU, and what a step asks of the device and the network."""

import gzip
import json

import pytest
from mlflow import MlflowClient
from torch.profiler import profile

from raymega.engine.engine import Engine
from tests.ranks import mesh_for, on_ranks, train_on_ranks
from tests.tiny import column, events, tiny_config, tiny_job


def test_a_window_gives_a_trace_for_each_rank_and_a_table(corpus, tmp_path):
    run, settings = tmp_path / "run", {"run__profile": [2, 3], "run__peak_tflops": 0.5, "run__checkpoint_every": 3}
    summary = train_on_ranks(2, tiny_config(corpus, "gpt", run, train__steps=4, run__mlflow=True, **settings))
    traces = sorted((run / "profile").iterdir())
    for trace in traces:
        names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
        assert names.count("raymega:optimizer") == 2
    (table,) = events(run, "profile")
    assert all(table["seconds"][row] > 0 for row in ("forward", "backward", "saving", "communication (within those)"))
    assert column(run, "mfu") == pytest.approx([2 * rate for rate in column(run, "tflops")])
    client = MlflowClient(summary.tracking_uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    assert sorted(file.path for file in client.list_artifacts(tracked.info.run_id)) == [trace.name for trace in traces]
    assert len(traces) == 2


def calls_in_a_step(job):
    engine = Engine(job, mesh_for(job))
    engine.initialise()
    batches = engine.share.load(job.data.train, range(8))
    engine.backward(batches)
    with profile() as trace:
        engine.backward(batches)
    counts = {event.key: event.count for event in trace.key_averages()}
    return sum(count for name, count in counts.items() if name.startswith("c10d::")), counts.get("aten::nonzero", 0)


def test_replicas_communicate_once_for_each_block_however_many_micro_batches(corpus):
    for micro_batch in (1, 4):
        # A gather and a reduction for two blocks and the rest; the counts; the totals.
        assert on_ranks(2, calls_in_a_step, tiny_job(corpus, layout__micro_batch=micro_batch))[0] == (2 * 3 + 2, 0)
