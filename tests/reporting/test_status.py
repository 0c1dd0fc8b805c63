"""`raymega status`, on runs that are alive, ended and dead."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import raymega
from raymega.job.messages import Busy
from raymega.launch.driver.open_run import open_run
from raymega.reporting import status
from raymega.tracking import status_file
from tests.commands import raymega_command
from tests.faulty import Faulty
from tests.processes import wait_until
from tests.ranks import train_on_ranks
from tests.tiny import column, tiny_config, tiny_job


def when(run, condition):
    return wait_until(lambda: (run / status_file.FILE).exists() and condition(found := raymega.status(run)) and found)


@pytest.mark.slow
def test_a_live_run_and_then_a_stopped_one(corpus, tmp_path):
    config = tiny_config(corpus, "gpt", tmp_path, run__checkpoint_every=2, train__steps=99, run__stop_at_step=25)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train_on_ranks, 2, config, task=Faulty("dawdle", range(99)))
        live = when(tmp_path, lambda found: found["step"] and found["checkpoint"])
        running.result()
    assert (live["state"], live["workers"], live["loss"]) == ("training", 2, column(tmp_path)[live["step"] - 1])
    assert live["seconds_left"] == pytest.approx((99 - live["step"]) * 8 * 24 / live["tokens_per_second"])
    ended = raymega_command("status", tmp_path / "config.yaml", "--json").json
    assert (ended["state"], ended["step"], ended["workers"], ended["checkpoint"]["step"]) == ("stopped", 25, 0, 25)

    next(tmp_path.glob("checkpoints/step-000025/*.safetensors")).unlink()
    shown = raymega_command("status", tmp_path).out
    assert "checkpoint  step 24, " in shown and "A checkpoint is damaged" in shown


def test_the_reason_when_nothing_moves(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(status_file, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(status, "_SLOW_SECONDS", 0.2)
    line = {"step": 1, "time": 1.0, "loss": 2.0, "lr": 0, "grad_norm": 1, "samples": 8, "workers": 4}
    line |= {"tokens": 9, "seconds": 0.01, "data_seconds": 0}
    start = {"step": 0, "workers": 4, "lost_steps": 0, "lost_worker_seconds": 0}

    def says(state, words):
        return when(tmp_path, lambda found: found["state"] == state and words in found["reason"])

    with pytest.raises(raymega.TrainingError), open_run(tiny_job(corpus, run_dir=tmp_path), quiet=True) as run:
        says("waiting", "Starting")
        run.recorder.warn("waiting", "Waiting for nodes: the run needs 4 workers")
        says("waiting", "needs 4 workers")
        run.recorder.event("start", "Starting", **start)
        run.recorder.metrics(line)
        says("stalled", "cluster.hang_seconds=600")
        run.handle(Busy("Evaluating."))
        says("training", "Evaluating")
        run.disrupted("fault", "Rank 3 was lost")
        assert says("waiting", "Rank 3 was lost")["workers"] == 0
        with monkeypatch.context() as later:
            later.setattr(status, "time", SimpleNamespace(time=lambda: time.time() + 3600))
            says("silent", "has not reported for 1h 00m")
        raise raymega.TrainingError("giving up")
    says("failed", "giving up")
