"""Exit statuses and messages of the command line, and the scripts in experiments/."""

import runpy
import subprocess
import sys

import pytest

from raymega.cli import script
from raymega.config.check import check
from raymega.config.load import load_config
from tests.processes import REPOSITORY
from tests.tiny import column

EXPERIMENTS = sorted((REPOSITORY / "experiments").glob("*.py"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.yaml"], "missing.yaml"),
        (["train", "job.yaml", "optim.lrr=1"], "did you mean optim.lr?"),
        (["train", "job.yaml"], "nowhere"),
        (["demo", "layout.tensor=3"], "does not divide"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(tmp_path, arguments, message):
    (tmp_path / "job.yaml").write_text("data: {paths: nowhere}")
    done = subprocess.run([sys.executable, "-m", "raymega", *arguments], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True), line


@pytest.mark.parametrize("file", EXPERIMENTS, ids=lambda file: file.stem)
def test_each_experiment_is_a_valid_job(file):
    config = load_config(runpy.run_path(str(file))["CONFIG"], ["data.paths=shards", "train.steps=10"])
    check(config)
    assert config.run.dir == f"runs/{file.stem.replace('_', '-')}"


def test_without_data_an_experiment_makes_a_trial_and_shrinks_what_cannot_fit(
    ray_cluster, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(script, "_BYTES_PER_PARAMETER", 10**9)
    monkeypatch.setattr(sys, "argv", ["", "model.hidden_size=64", f"run.dir={tmp_path}", "run.mlflow=false"])
    runpy.run_path(str(REPOSITORY / "experiments/megatron_gpt.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "No data.paths was given" in output
    assert "shrinks it from 32 layers to 1" in output
    assert column(tmp_path, "skipped") == [0, 0, 0]
