"""Faults in one rank, and in the driver, on the embedded Ray."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import ray
from mlflow import MlflowClient

import raymega
from raymega.config.load import dump_config
from raymega.errors import CheckpointError, TrainingError, UserError
from raymega.launch.driver.sizing import Sizing
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.tracking.mlflow import tracking_uri
from tests.faulty import Asynchronous, BuggyWorker, Faulty, KilledForMemory, MissingInterface, SlowDisk
from tests.processes import Watched, user_environment, wait_until
from tests.ranks import train_on_ranks
from tests.tiny import column, events, tiny_config


@pytest.mark.slow
def test_a_hung_rank_is_named_with_its_stack_and_a_slow_save_is_left_alone(ray_cluster, corpus, tmp_path):
    settings = {"cluster__workers": 2, "cluster__hang_seconds": 6, "run__checkpoint_every": 0, "train__steps": 6}
    task = SlowDisk("sleep_for_ever", (5,), rank=1, once=str(tmp_path / "struck"))
    raymega.train(tiny_config(corpus, "gpt", tmp_path / "run", **settings), task=task)
    (fault,) = events(tmp_path / "run", "fault")
    assert fault["message"].startswith("Rank 1 ")
    assert "in sleep_for_ever" in fault["message"]
    assert events(tmp_path / "run", "checkpoint")[0]["seconds"] > 6
    assert len(column(tmp_path / "run")) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("dies", "cause"), [(False, "hang"), (True, "killed")])
def test_the_rank_at_fault_is_named_when_all_wait_at_one_line(ray_cluster, corpus, tmp_path, dies, cause):
    settings = {"cluster__workers": 2, "cluster__hang_seconds": 600 if dies else 6, "train__steps": 1}
    task = Asynchronous(str(tmp_path / "struck"), dies)
    raymega.train(tiny_config(corpus, "gpt", tmp_path / "run", **settings), task=task)
    (fault,) = events(tmp_path / "run", "fault")
    assert fault["cause"] == cause and fault["message"].startswith("Rank 1 ")


@pytest.mark.slow
def test_ranks_that_cannot_connect_are_not_started_again(ray_cluster, corpus, tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)could not connect.*nowhere0.*NCCL_SOCKET_IFNAME"):
        raymega.train(tiny_config(corpus, "gpt", tmp_path, cluster__workers=2), task=MissingInterface())
    assert not events(tmp_path, "fault")


@pytest.mark.slow
def test_an_error_that_comes_back_ends_the_run_at_its_second_time(ray_cluster, corpus, tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)ZeroDivisionError: a bug in the task; giving up.*in bug"):
        raymega.train(tiny_config(corpus, "gpt", tmp_path), task=Faulty("bug", (3,)))
    assert len(events(tmp_path, "start")) == 2
    assert events(tmp_path, "end")[0]["status"] == "failed"


def test_running_out_of_memory_is_reported_once_with_advice(ray_cluster, corpus, tmp_path):
    with pytest.raises(UserError, match=r"out of memory.*layout\.micro_batch"):
        raymega.train(tiny_config(corpus, "gpt", tmp_path, layout__micro_batch=8), task=Faulty("exhaust_memory", (2,)))
    assert len(events(tmp_path, "start")) == 1


@pytest.mark.slow
def test_an_automatic_micro_batch_shrinks_until_it_fits_and_learns_the_same(ray_cluster, corpus, tmp_path):
    raymega.train(tiny_config(corpus, "gpt", tmp_path / "ray"), task=Faulty("exhaust_memory", range(2, 99)))
    assert [event["message"][-2:] for event in events(tmp_path / "ray", "out_of_memory")] == ["4.", "2."]
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "one"))
    assert column(tmp_path / "ray") == pytest.approx(column(tmp_path / "one"), abs=1e-9, rel=0)


@pytest.mark.slow
def test_kills_are_not_taken_for_a_lack_of_memory(ray_cluster, corpus, tmp_path):
    with pytest.raises(TrainingError, match="SIGKILL; giving up after 3 failures") as caught:
        raymega.train(tiny_config(corpus, "gpt", tmp_path, cluster__max_restarts=2), task=Faulty("die", (1,)))
    assert "memory" not in str(caught.value)
    assert not events(tmp_path, "out_of_memory")


@pytest.mark.slow
def test_a_kill_that_the_kernel_owns_up_to_halves_the_micro_batch(ray_cluster, corpus, tmp_path):
    task = KilledForMemory("die", (2,), once=str(tmp_path / "struck"))
    raymega.train(tiny_config(corpus, "gpt", tmp_path / "run", train__steps=2), task=task)
    assert [event["message"][-2:] for event in events(tmp_path / "run", "out_of_memory")] == ["4."]


def test_a_worker_whose_rank_always_dies_is_left_out(ray_cluster, corpus, tmp_path):
    settings = {"cluster__workers": [1, 2], "cluster__max_restarts": 1, "cluster__grow_seconds": 600}
    raymega.train(tiny_config(corpus, "gpt", tmp_path, train__steps=2, **settings), task=Faulty("die", (1,), rank=1))
    (left_out,) = events(tmp_path, "left_out")
    assert left_out["device"] == f"worker {events(tmp_path, 'start')[0]['ranks'][1]['worker_pid']}"
    assert column(tmp_path, "workers") == [1, 1]


@pytest.mark.slow
def test_a_driver_that_slept_accuses_nobody(ray_cluster, corpus, tmp_path, monkeypatch):
    poll, slept = WorkerGroup.poll, []

    def poll_after_a_suspension(workers):
        if slept or not column(tmp_path):
            return poll(workers)
        (rank,) = events(tmp_path, "start")[0]["ranks"]
        slept.extend([rank["pid"], rank["worker_pid"]])
        for pid in slept:
            os.kill(pid, signal.SIGSTOP)
        try:
            if envelopes := poll(workers):  # they count as progress, so the sleep must come after them
                slept.clear()
                return envelopes
            time.sleep(9)
            return poll(workers)  # the driver is the first to wake
        finally:
            for pid in (rank["pid"], rank["worker_pid"]):
                os.kill(pid, signal.SIGCONT)

    monkeypatch.setattr(WorkerGroup, "poll", poll_after_a_suspension)
    settings = {"cluster__hang_seconds": 8, "cluster__silence_seconds": 8, "train__steps": 10}
    raymega.train(tiny_config(corpus, "gpt", tmp_path, **settings), task=Faulty("dawdle", range(99)))
    assert slept
    assert not events(tmp_path, "fault")


@pytest.mark.slow
def test_a_bug_in_a_worker_s_thread_reaches_the_driver_and_ray_s_log(ray_cluster, corpus, tmp_path):
    raymega.train(tiny_config(corpus, "gpt", tmp_path, train__steps=1), task=BuggyWorker(str(tmp_path / "struck")))
    (failure,) = events(tmp_path, "worker_failed")
    assert "in broken_relay" in failure["message"] and "a bug in the worker" in failure["message"]
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    assert any("in broken_relay" in file.read_text() for file in logs.glob("worker-*.err"))


@pytest.mark.slow
def test_ctrl_c_saves_and_a_dead_driver_blocks_nobody(corpus, tmp_path):
    folder = tmp_path / "run"
    settings = {"train__steps": 10**6, "run__checkpoint_every": 10, "run__mlflow": True, "optim__lr": 1e-4}
    config = tiny_config(corpus, "gpt", folder, **settings)
    (tmp_path / "job.yaml").write_text(dump_config(config))
    command, environment = [sys.executable, "-m", "raymega", "train", "job.yaml"], user_environment(tmp_path / "home")

    with Watched(command, env=environment, cwd=tmp_path) as run:
        run.wait(until=lambda: len(column(folder)) > 14)
        with pytest.raises(CheckpointError, match=f"in use by another driver .process {run.process.pid}"):
            raymega.train(config)
        run.process.kill()  # and with it the embedded head
        wait_until(lambda: not run.survivors())
    with Watched([*command, "cluster.workers=2"], env=environment, cwd=tmp_path) as run:
        run.wait(until=lambda: column(folder, "workers").count(2) > 14)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait() == 130, run.output
        run.assert_gone()
        losses = column(folder)
        assert f"saved at step {len(losses)};" in run.output

    client = MlflowClient(tracking_uri(str(folder)))
    (tracked,) = client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    assert tracked.info.status == "KILLED"
    assert [point.step for point in client.get_metric_history(tracked.info.run_id, "loss")] == column(folder, "step")
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "one", run__stop_at_step=len(losses), **settings | OFF))
    assert losses == pytest.approx(column(tmp_path / "one"), abs=1e-9, rel=0)


OFF = {"run__mlflow": False, "run__checkpoint_every": 0}


@pytest.mark.parametrize(
    ("workers", "tensor", "slots", "plan"),
    [
        ([2, 8], 2, {"a": 3, "b": 3, "c": 1}, {"a": 2, "b": 2}),
        ([4, 8], 2, {"a": 3, "b": 1, "c": 1}, {}),
        ([1, 5], 2, {"a": 2, "b": 8}, {"b": 4}),
        ([1, 100], 1, {"a": 64}, {"a": 8}),  # no more replicas than samples
        (3, 1, {"a": 2}, {}),
    ],
)
def test_sizes_are_legal_and_tensor_groups_stay_on_a_node(corpus, workers, tensor, slots, plan):
    assert Sizing.of(tiny_config(corpus, cluster__workers=workers, layout__tensor=tensor)).fit(slots) == plan
