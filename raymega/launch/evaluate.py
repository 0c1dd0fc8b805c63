"""`raymega.evaluate`: scoring a checkpoint. It is a run of no steps that starts from that checkpoint's weights."""

import contextlib
import math
import os
import uuid
from dataclasses import replace
from typing import Any, Literal

from raymega.checkpoint.manifest import Manifest, read_manifest
from raymega.checkpoint.store import run_of
from raymega.config.load import Overrides, load_config, parse_overrides
from raymega.data.sample import Scorable
from raymega.errors import ConfigError
from raymega.job.job import Job, plan_job
from raymega.launch.train import launch, under_torchrun
from raymega.storage.paths import StoragePath, storage_path
from raymega.tasks.task import Task
from raymega.tracking.reporter import scores
from raymega.weights.runs import find_checkpoint


def evaluate(
    run: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    split: Literal["valid", "test"] = "valid",
    task: Task | None = None,
) -> dict[str, float | None]:
    """Return the metrics of a checkpoint, or of a run's newest, on one worker unless `overrides` say otherwise.

    Files such as predictions.json go to `eval/step-N-SPLIT` in the run folder, or to `run.dir` if that is overridden.
    """
    checkpoint = find_checkpoint(run)
    given = parse_overrides(overrides)
    manifest = read_manifest(checkpoint)
    run_dir = run_of(checkpoint) or checkpoint.parent
    out = storage_path(given.pop("run.dir", str(run_dir / "eval" / f"{checkpoint.name}-{split}")))
    # Where the workers can see it. Under torchrun, every rank must arrive at the same name.
    scratch = out / f".scratch-{'torchrun' if under_torchrun() else uuid.uuid4().hex[:8]}"
    is_driver = not under_torchrun() or os.environ["RANK"] == "0"
    job = _plan_evaluation(checkpoint, manifest, given, split, task, scratch)
    try:
        summary = launch(job, quiet=True)
        if is_driver:
            for entry in scratch.entries():
                if "predictions" in entry.name:
                    (out / entry.name).write((scratch / entry.name).read())
    finally:
        with contextlib.suppress(OSError):
            if is_driver:
                _delete(scratch)
                out.delete()  # if it is empty
    metrics = {key.removeprefix("valid_"): value for key, value in scores(summary.metrics).items()}
    if (loss := metrics.get("lm_loss")) is not None:
        metrics["perplexity"] = math.exp(min(loss, 700))
    return {"step": manifest.step, **metrics}


def _plan_evaluation(
    checkpoint: StoragePath,
    manifest: Manifest,
    given: dict[str, Any],
    split: Literal["valid", "test"],
    task: Task | None,
    scratch: StoragePath,
) -> Job:
    """Return a job of no steps whose validation data is `split`. It keeps the recipe, but not the run's layout."""
    settings: dict[str, Any] = {
        "model.init_from": str(checkpoint),
        "layout": {},
        "cluster": {},
        "run": {"dir": str(scratch), "eval_samples": manifest.config["run"]["eval_samples"], "mlflow": False},
        "sweep": {},
    }
    if eval_paths := given.get("data.eval_paths"):
        if split == "test":
            raise ConfigError("data.eval_paths is scored whole, in place of a split; leave out --split test")
        settings |= {"data.paths": eval_paths, "data.weights": None}  # the training data need not be at hand
    config = load_config(load_config(manifest.config, settings), given)
    if config.cluster.workers == "auto" and not under_torchrun():
        config = load_config(config, {"cluster.workers": config.layout.replica_size})
    job = plan_job(config, task)
    if isinstance(job.data.valid, Scorable) and "run.eval_samples" in given:
        raise ConfigError("run.eval_samples has no effect on this task, which scores every sample; remove it")
    dataset = job.data.valid if split == "valid" else job.data.test
    if dataset is None:
        raise ConfigError(f"the run has no {split} data; give some with data.eval_paths=PATH")
    return replace(job, steps=0, data=replace(job.data, valid=dataset))


def _delete(folder: StoragePath) -> None:
    for entry in folder.entries():
        if entry.size is None:
            _delete(folder / entry.name)
        else:
            (folder / entry.name).delete()
    folder.delete()
