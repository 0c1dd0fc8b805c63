"""`raymega demo`."""

import shlex
import shutil
import sys
from typing import TYPE_CHECKING

from raymega.cli.arguments import Overrides
from raymega.display import say

if TYPE_CHECKING:
    from raymega.run.run import Summary

_CONFIG = {
    "task": {"kind": "bert"},
    # With rotary positions BERT starts to use context within a few hundred steps; learned ones take thousands.
    "model": {"num_layers": 2, "hidden_size": 128, "num_heads": 4, "positions": "rotary"},
    "data": {"seq_len": 64, "split": "95,5,0"},
    "optim": {"lr": 2e-3, "betas": [0.9, 0.98], "warmup_steps": 50},
    "train": {"steps": 600, "global_batch": 32},
    "layout": {"tensor": 2},
    "run": {"dir": "runs/demo", "checkpoint_every": 200, "eval_every": 200, "log_every": 50},
}


def demo(overrides: Overrides = None) -> None:
    """Train a tokenizer and a small BERT on two workers, on text that ships with Python."""
    from raymega.cli.script import with_demo_text
    from raymega.config.check import check
    from raymega.config.load import load_config
    from raymega.launch.train import train

    config = load_config(_CONFIG, overrides or ())
    check(load_config(config, {"data.paths": config.data.paths or "to come"}))
    if not config.data.paths:
        say("Training a tokenizer on Python's language reference, and writing shards.")
        config = with_demo_text(config)
    _conclude(train(config))


def _conclude(summary: "Summary") -> None:
    from raymega.run.folder import CONFIG, REPORT
    from raymega.run.record import METRICS
    from raymega.storage.paths import storage_path
    from raymega.tracking.curve import plot
    from raymega.tracking.journal import read_records

    folder = storage_path(summary.dir)
    points = [(line["step"], line["loss"]) for line in read_records(folder / METRICS) if line.get("loss") is not None]
    say(f"\nTraining loss\n{plot(points, min(100, shutil.get_terminal_size().columns), 14)}\n")
    if summary.tracking_uri is not None and summary.tracking_uri.startswith("sqlite"):
        say(f"Open MLflow:\n  {_command('mlflow')} ui --backend-store-uri {shlex.quote(summary.tracking_uri)}")
    elif summary.tracking_uri is not None:
        say(f"Open MLflow at {summary.tracking_uri}")
    raymega = _command("raymega")
    run = shlex.quote(str(folder))
    say(f"Look inside:\n  {raymega} inspect {run} --step 1\n  open {folder / REPORT} in a browser")
    say(
        "Train on your own text (.txt, .jsonl, .csv or .parquet):\n"
        f"  {raymega} prepare my-text/ --out corpus/mine --train-tokenizer wordpiece --vocab-size 16000 --sentences\n"
        f"  {raymega} train {shlex.quote(str(folder / CONFIG))} data.paths=corpus/mine run.dir=runs/mine"
    )


def _command(name: str) -> str:
    """Return how to type one of this environment's programs, which need not be on the PATH."""
    from os.path import relpath
    from pathlib import Path

    own = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(own) or not own.exists():
        return name
    return shlex.quote(min(str(own), relpath(own), key=len))
