"""`raymega demo`."""

import shlex
import shutil
import sys
from typing import TYPE_CHECKING, Any

from raymega.cli.arguments import Overrides
from raymega.display import say
from raymega.errors import UserError

if TYPE_CHECKING:
    from raymega.config.schema import Config
    from raymega.run.run import Summary

_SHARED: dict[str, Any] = {
    "task": {"kind": "bert"},
    "model": {"num_layers": 2, "hidden_size": 128, "num_heads": 4},
    "data": {"seq_len": 64, "split": "95,5,0"},
    "train": {"steps": 600, "global_batch": 32},
    "layout": {"tensor": 2},
    "run": {"dir": "runs/demo", "checkpoint_every": 200, "eval_every": 200, "log_every": 50},
}
_WITHOUT_PRESET = _SHARED | {
    # With rotary positions BERT starts to use context within a few hundred steps; learned ones take thousands.
    "model": _SHARED["model"] | {"positions": "rotary"},
    "optim": {"lr": 2e-3, "betas": [0.9, 0.98], "warmup_steps": 50},
}
_SUIT_THE_PRESET = {"task.kind", "model.num_layers", "model.hidden_size", "model.num_heads"}
_PROMPTS = {
    "bert": (
        "If the name is not found, an exception is [MASK].",
        "This method should [MASK] an integer.",
        "The expression is evaluated from left to [MASK].",
        "A function can be called with keyword [MASK].",
    ),
    "gpt": ("If the name is not found,", "This method should"),
}


def demo(overrides: Overrides = None) -> None:
    """Train a tokenizer and a small BERT on two workers, on text that ships with Python.

    It uses preset=fast. If you set a key under task, model or optim, other than the kind of task or a size, it uses
    Megatron's block with AdamW, unless you add preset=fast.
    """
    from raymega.cli.script import with_demo_text
    from raymega.config.check import check
    from raymega.config.load import load_config
    from raymega.launch.train import train

    config = _choose_config(overrides or [])
    check(load_config(config, {"data.paths": config.data.paths or "to come"}))
    on_demo_text = not config.data.paths
    if on_demo_text:
        say("Training a tokenizer on Python's language reference, and writing shards.")
        config = with_demo_text(config)
    summary = train(config)
    _point_onwards(summary)
    if on_demo_text and summary.finished and config.task.kind in _PROMPTS:
        _show_the_model(config, summary)


def _choose_config(overrides: list[str]) -> "Config":
    """Use the preset, unless the overrides set out a recipe of their own, or the run began without it."""
    from raymega.config.load import load_config, parse_overrides
    from raymega.config.preset import obstacle
    from raymega.run.validation import with_run_located
    from raymega.weights.load.initial import checkpoint_to_continue

    given = parse_overrides(overrides)
    if given.get("preset") is not None:
        return load_config(_SHARED, overrides)
    plain = load_config(_WITHOUT_PRESET, overrides)
    own_recipe = any(key.startswith(("preset", "task", "model", "optim")) for key in given.keys() - _SUIT_THE_PRESET)
    if own_recipe or obstacle(plain):
        return plain
    begun = checkpoint_to_continue(with_run_located(plain))
    if begun and load_config(begun[1].config).optim.kind == plain.optim.kind:
        return plain
    return load_config(_SHARED | {"preset": "fast"}, overrides)


def _show_the_model(config: "Config", summary: "Summary") -> None:
    from raymega.generation.generate import generate
    from raymega.job.job import plan_job
    from raymega.reporting.counting import loss_by_counting

    if loss := summary.metrics.get("valid_lm_loss"):
        counting = loss_by_counting(plan_job(config))
        say(f"\nThe loss on held-out text is {loss:.2f}. Guessing by how common each token is gives {counting:.2f}.")
    say("It fills in:" if config.task.kind == "bert" else "It writes:")
    for prompt in _PROMPTS[config.task.kind]:
        options: dict[str, Any] = {"max_tokens": 20} if config.task.kind == "gpt" else {}
        try:
            say(f"  {prompt}\n    {generate(summary.dir, prompt, **options).full_text}")
        except UserError as error:  # as with a very short data.seq_len
            say(f"  {error}")
            return


def _point_onwards(summary: "Summary") -> None:
    from raymega.run.folder import REPORT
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
        f"  {raymega} demo data.paths=corpus/mine run.dir=runs/mine"
    )


def _command(name: str) -> str:
    """Return how to type one of this environment's programs, which need not be on the PATH."""
    from os.path import relpath
    from pathlib import Path

    own = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(own) or not own.exists():
        return name
    return shlex.quote(min(str(own), relpath(own), key=len))
