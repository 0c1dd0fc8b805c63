"""What is taken as evidence for the cause of a fault."""

import pickle
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

from raymega.engine.failures import cause_of
from raymega.errors import DataError, DataUnreachable, Diverged, TrainingError
from raymega.launch.worker import readiness
from raymega.launch.worker.oom import count_oom_kills
from raymega.sweeps import tune
from tests.tiny import tiny_job


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), "hardware"),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), "hardware"),
        (dist.DistBackendError("ncclUnhandledCudaError\nCuda failure 'uncorrectable NVLink error'"), "hardware"),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), "error"),
        (ValueError("the answer to question 7 is 'out of memory'"), "error"),
        (torch.OutOfMemoryError(), "final"),
        (DataError("a row is malformed"), "final"),
        (DataUnreachable("the cache is full"), "unreachable"),
        (OSError("AWS Error ACCESS_DENIED"), "unreachable"),
        (ChildProcessError(), "builder"),
    ],
)
def test_each_exception_has_its_cause(error, cause):
    assert cause_of(error) == cause


@pytest.mark.parametrize(
    ("groups", "counter", "count"),
    [
        ("0::/pods/a", "memory.events", 2),
        ("0::/pods/a", "pods/a/memory.events", 2),
        ("4:memory:/a\n0::/", "memory/a/memory.oom_control", 2),
        ("0::/pods/a", "pods/b/memory.events", 9),
    ],
)
def test_kills_for_memory_are_counted_in_the_own_cgroup_or_else_the_machine(tmp_path, groups, counter, count):
    assert count_oom_kills(tmp_path) == 0
    files = {"proc/self/cgroup": groups, "proc/vmstat": "oom_kill 9"}
    for name, text in (files | {f"sys/fs/cgroup/{counter}": "oom_kill_disable 0\noom_kill 2\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_oom_kills(tmp_path) == count


@pytest.mark.parametrize(
    ("error", "status"),
    [(Diverged("it blew up"), "diverged"), (TrainingError("Rank 0 raised ValueError: age is not finite"), "failed")],
)
def test_a_trial_s_status_follows_the_type_of_its_error(tmp_path, monkeypatch, error, status):
    monkeypatch.setattr(tune, "plan_job", MagicMock(side_effect=error))
    assert tune._run_trial(MagicMock(), MagicMock(status="pending"), tmp_path / "stop").status == status


def test_a_refusal_by_the_store_is_tried_again_and_is_then_the_node_s_problem(server, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "_PAUSES_SECONDS", (0, 0))
    (tmp_path / readiness.INFO).touch()
    pickled = pickle.dumps(tiny_job(bucket, "gpt", tmp_path).for_workers())
    monkeypatch.setenv("RAYMEGA_CACHE", str(tmp_path / "another-node"))
    server.fault = lambda method, path: "403 Forbidden"
    with pytest.raises(readiness.NodeUnready, match="credentials"):
        readiness.open_job(pickled)
    refusals = ["403 Forbidden"]
    server.fault = lambda method, path: refusals.pop() if refusals else None
    readiness.open_job(pickled)
    assert not refusals
