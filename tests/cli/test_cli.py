"""Help, completion, and the scripts in experiments/."""

import os
import runpy
import subprocess
import sys

import pytest
import typer

from raymega.cli import script
from raymega.cli.main import app
from raymega.config.check import check
from raymega.config.load import load_config
from tests.commands import raymega_command
from tests.processes import REPOSITORY
from tests.tiny import column

EXPERIMENTS = sorted((REPOSITORY / "experiments").glob("*.py"))


@pytest.mark.parametrize("file", EXPERIMENTS, ids=lambda file: file.stem)
def test_each_experiment_is_a_valid_job(file):
    config = load_config(runpy.run_path(str(file))["CONFIG"], ["data.paths=shards", "train.steps=10"])
    check(config)
    assert config.run.dir == f"runs/{file.stem.replace('_', '-')}"


@pytest.mark.slow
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


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_and_option_has_help(name):
    command = typer.main.get_command(app).commands[name]
    assert command.help and all(param.help for param in command.params)
    assert raymega_command(name, "-h").out.startswith(f"Usage: raymega {name}")


def test_the_shell_completes_commands_and_options():
    for words, expected in (("raymega ins", "inspect"), ("raymega inspect --st", "--step")):
        asked = {"_RAYMEGA_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        done = subprocess.run([sys.executable, "-m", "raymega"], env=os.environ | asked, capture_output=True, text=True)
        assert done.stdout.split() == [expected]
