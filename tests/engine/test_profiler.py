"""Traces, the table of a step, and MFU."""

import gzip
import json

import pytest

from tests.ranks import train_on_ranks
from tests.tiny import column, events, tiny_config


def test_a_window_gives_a_trace_for_each_rank_and_a_table(corpus, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    run, settings = tmp_path / "run", {"run__profile": [2, 3], "run__peak_tflops": 0.5, "run__checkpoint_every": 3}
    summary = train_on_ranks(2, tiny_config(corpus, "gpt", run, train__steps=4, run__mlflow=True, **settings))
    traces = sorted((run / "profile").iterdir())
    for trace in traces:
        names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
        assert names.count("raymega:optimizer") == 2
    (table,) = events(run, "profile")
    assert all(table["seconds"][row] > 0 for row in ("forward", "backward", "saving", "communication (within those)"))
    assert column(run, "mfu") == pytest.approx([2 * rate for rate in column(run, "tflops")])
    client = mlflow.MlflowClient(summary.tracking_uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    assert sorted(file.path for file in client.list_artifacts(tracked.info.run_id)) == [
        "report.html",
        *(trace.name for trace in traces),
    ]
    assert len(traces) == 2
