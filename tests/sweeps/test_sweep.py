"""A whole sweep on Ray Tune."""

import json

import pytest
from mlflow import MlflowClient

import raymega
from raymega.errors import CheckpointError
from raymega.launch.ray.session import ray_session
from raymega.tracking.mlflow import tracking_uri
from tests.ranks import train_on_ranks
from tests.tiny import events, tiny_config


@pytest.mark.slow
def test_a_sweep_marks_bad_trials_resumes_and_writes_the_best(corpus, tmp_path, capsys):
    folder = tmp_path / "sweep"
    settings = {"run__mlflow": True, "train__steps": 40, "cluster__workers": 2, "optim__clip_grad": 0}
    space = {"optim.lr": {"grid": [0.01, -1, 1000.0, 0.00001]}}
    config = tiny_config(corpus, "gpt", folder, sweep__space=space, **settings)
    with ray_session(min_cpus=4):
        raymega.sweep(config, ["sweep.trials=3"])
        assert "2 at a time" in capsys.readouterr().out
        result = raymega.sweep(config)

    assert [(trial.number, trial.status) for trial in result.trials[:2]] == [(0, "finished"), (3, "stopped")]
    assert {trial.number: trial.status for trial in result.trials[2:]} == {1: "invalid", 2: "diverged"}
    assert len(events(folder / "trials/trial-000", "end")) == 1
    assert result.trials[1].rungs.keys() == {"40"}
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert len((folder / "results.csv").read_text().splitlines()) == 5

    client = MlflowClient(tracking_uri(str(folder)))
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    }
    parent = runs.pop("sweep")
    assert (parent.info.status, parent.data.metrics["best_valid_loss"]) == ("FINISHED", result.best.score)
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert "best.yaml" in [file.path for file in client.list_artifacts(parent.info.run_id)]

    again = train_on_ranks(1, raymega.load_config(result.best_config, ["run.mlflow=false"]))
    assert again.metrics["valid_loss"] == pytest.approx(result.best.score, abs=1e-9)
    with pytest.raises(CheckpointError, match="holds another sweep"):
        raymega.sweep(config, ["train.seed=1"])
    assert json.loads((folder / "sweep.json").read_text())["version"] == 1
