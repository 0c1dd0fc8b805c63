"""Whole runs on Ray, and under torchrun without it."""

import signal
import sys

import pytest
from mlflow import MlflowClient

import raymega
from raymega.config.load import dump_config
from raymega.engine.engine import Engine
from raymega.errors import DataError, Interrupted
from raymega.launch.signals import StopRequest
from raymega.launch.train import train_on_ray
from raymega.parallel.mesh import Mesh
from tests.processes import REPOSITORY, Watched, user_environment
from tests.ranks import train_on_ranks
from tests.tiny import column, lines, tiny_config, tiny_job


class StopOnceStreamed:
    def __init__(self):
        self.stop, self.streamed = StopRequest(), 0

    def metrics(self, record):
        self.streamed += record.get("streamed", 0)
        if self.streamed > 40:  # past the first window
            self.stop.ask(signal.SIGTERM)

    def event(self, record):
        pass

    close = event


@pytest.mark.slow
def test_ray_data_streams_the_batches_that_one_process_builds(ray_cluster, corpus, tmp_path):
    job = tiny_job(corpus, "bert", tmp_path, cluster__workers=2, layout__pipeline=2, train__steps=10**6, optim__lr=0)
    watcher = StopOnceStreamed()
    with pytest.raises(Interrupted, match="saved at step"):
        train_on_ray(job, watcher.stop, [watcher])
    engine = Engine(tiny_job(corpus, "bert"), Mesh())
    engine.initialise()
    for line in [line for line in lines(tmp_path) if line["streamed"]]:
        batches = engine.splitter.load(job.data.train, range(line["samples"] - 8, line["samples"]))
        assert line["loss"] == pytest.approx(engine.forward_backward(batches).loss, abs=1e-12)


def test_a_run_on_four_workers_is_the_same_and_is_in_mlflow(ray_cluster, corpus, tmp_path):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "one"))
    settings = {
        "cluster__workers": 4,
        "layout": {"tensor": 2, "pipeline": 2},
        "run__mlflow": True,
        "run__checkpoint_every": 15,
    }
    summary = raymega.train(tiny_config(corpus, "gpt", tmp_path / "ray", **settings))

    assert column(tmp_path / "ray") == pytest.approx(column(tmp_path / "one"), abs=1e-9, rel=0)
    assert set(column(tmp_path / "ray", "workers")) == {4}
    client = MlflowClient(summary.tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.003")
    assert [point.value for point in client.get_metric_history(run.info.run_id, "loss")] == column(tmp_path / "ray")
    assert run.data.metrics["tflops"] > 0
    assert run.data.tags["checkpoint.latest"] == summary.checkpoint == str(tmp_path / "ray/checkpoints/step-000020")


def test_a_mistake_is_found_before_anything_starts(tmp_path):
    with pytest.raises(DataError, match="nowhere"):
        raymega.train({"data": {"paths": str(tmp_path / "nowhere")}, "run": {"dir": str(tmp_path / "run")}})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_demo_is_private_quiet_and_leaves_nothing_running(tmp_path):
    command = [sys.executable, "-m", "raymega", "demo", "train.steps=30"]
    with Watched(command, env=user_environment(tmp_path / "home"), cwd=tmp_path) as run:
        assert run.wait() == 0, run.output
        run.assert_private()
        run.assert_gone()
        output = run.output
    assert not list((tmp_path / "home").iterdir())
    assert set(column(tmp_path / "runs/demo", "workers")) == {2}
    for expected in ("tensor 2", "tokens/s", "Training loss", "mlflow ui", "raymega prepare", "how common", "[MASK]"):
        assert expected in output
    for noise in ("pid=", "INFO", "WARNING", "Warning"):
        assert noise not in output


def test_torchrun_needs_neither_ray_nor_mlflow(corpus, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(ray=None, mlflow=None)\n")
    (tmp_path / "job.yaml").write_text(dump_config(tiny_config(corpus, "bert", tmp_path / "two", run__mlflow=True)))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "raymega", "train", "job.yaml"]
    environment = user_environment(tmp_path / "home") | {
        "PYTHONPATH": f"{tmp_path}:{REPOSITORY}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with Watched(command, env=environment, cwd=tmp_path) as run:
        assert run.wait() == 0, run.output
    train_on_ranks(1, tiny_config(corpus, "bert", tmp_path / "one"))
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-9, rel=0)
