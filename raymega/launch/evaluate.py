"""`raymega.evaluate`: scoring a checkpoint. It is a run of no steps that starts from that checkpoint's weights."""

import contextlib
import math
import os
import uuid
from dataclasses import replace
from typing import Any, Literal

from raymega.checkpoint.manifest import read_manifest
from raymega.checkpoint.store import run_of
from raymega.config.load import Overrides, load_config, parse_overrides
from raymega.data.sample import Scorable
from raymega.errors import ConfigError
from raymega.job.job import plan_job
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
    checkpoint, given = find_checkpoint(run), parse_overrides(overrides)
    manifest = read_manifest(checkpoint)
    home = run_of(checkpoint) or checkpoint.parent
    out = storage_path(given.pop("run.dir", str(home / "eval" / f"{checkpoint.name}-{split}")))
    # Where the workers can see it. Under torchrun, every rank must arrive at the same name.
    scratch = out / f".scratch-{'torchrun' if under_torchrun() else uuid.uuid4().hex[:8]}"
    keeper = not under_torchrun() or os.environ["RANK"] == "0"
    run_section = {"dir": str(scratch), "eval_samples": manifest.config["run"]["eval_samples"], "mlflow": False}
    fresh: dict[str, Any] = {
        "model.init_from": str(checkpoint),
        "layout": {},
        "cluster": {},
        "run": run_section,
        "sweep": {},
    }
    if other := given.get("data.eval_paths"):
        if split == "test":
            raise ConfigError("data.eval_paths is scored whole, in place of a split; leave out --split test")
        fresh |= {"data.paths": other, "data.weights": None}  # the training data need not be at hand
    config = load_config(load_config(manifest.config, fresh), given)
    if config.cluster.workers == "auto" and not under_torchrun():
        config = load_config(config, {"cluster.workers": config.layout.replica_size})
    job = plan_job(config, task)
    if isinstance(job.data.valid, Scorable) and "run.eval_samples" in given:
        raise ConfigError("run.eval_samples has no effect on this task, which scores every sample; remove it")
    if (dataset := job.data.valid if split == "valid" else job.data.test) is None:
        raise ConfigError(f"the run has no {split} data; give some with data.eval_paths=PATH")
    try:
        summary = launch(replace(job, steps=0, data=replace(job.data, valid=dataset)), quiet=True)
        for entry in scratch.entries() if keeper else ():
            if "predictions" in entry.name:
                (out / entry.name).write((scratch / entry.name).read())
    finally:
        with contextlib.suppress(OSError):
            if keeper:
                _delete(scratch)
                out.delete()  # if it is empty
    metrics = {key.removeprefix("valid_"): value for key, value in scores(summary.metrics).items()}
    if (loss := metrics.get("lm_loss")) is not None:
        metrics["perplexity"] = math.exp(min(loss, 700))
    return {"step": manifest.step, **metrics}


def _delete(folder: StoragePath) -> None:
    for entry in folder.entries():
        _delete(folder / entry.name) if entry.size is None else (folder / entry.name).delete()
    folder.delete()
