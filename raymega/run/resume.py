"""Choosing the checkpoint that a run continues from, and refusing one that belongs to another recipe."""

from dataclasses import dataclass, replace

from raymega.checkpoint.manifest import Manifest, read_manifest
from raymega.checkpoint.store import Store
from raymega.config.load import load_config
from raymega.config.recipe import Change, changes, recipe
from raymega.convert.runs import find_checkpoint
from raymega.data.stream import Stream
from raymega.engine.job import Job
from raymega.engine.progress import Progress
from raymega.errors import CheckpointError, DamagedCheckpoint
from raymega.storage import Place, place


@dataclass(frozen=True)
class Origin:
    folder: Place | None  # None for fresh weights
    progress: Progress
    changes: list[Change]
    branched: bool = False


def find_origin(job: Job, damaged: dict[int, str], before: int | None = None) -> Origin:
    """Return the newest usable checkpoint, adding to `damaged` those that fail the quick checks.

    A rollback wants one from `before` a step; failing that it gets the oldest.
    """
    store = Store(place(job.config.run.dir))
    steps = store.steps()
    order = sorted(steps, key=lambda step: -step if before is None or step < before else step)
    for step in order:
        if step not in damaged:
            try:
                return _origin(job, store.folder(step), read_manifest(store.folder(step)), branched=False)
            except DamagedCheckpoint as error:
                damaged[step] = str(error)
    if steps:
        raise CheckpointError(
            f"every checkpoint in {store.root} is damaged: {'; '.join(damaged[step] for step in order)}. "
            "Restore one from a backup, or set another run.dir to start again"
        )
    if job.config.run.branch_from is None:
        return Origin(None, Progress(), [])
    if damaged:
        raise CheckpointError(f"run.branch_from is damaged: {next(iter(damaged.values()))}; choose another checkpoint")
    folder = find_checkpoint(job.config.run.branch_from, "run.branch_from")
    return _origin(job, folder, read_manifest(folder), branched=True)


def _origin(job: Job, folder: Place, manifest: Manifest, branched: bool) -> Origin:
    old = load_config(manifest.config)
    if not branched and job.config.run.branch_from not in (None, old.run.branch_from):
        raise CheckpointError(
            f"run.branch_from starts a new run, but {job.config.run.dir} has one; set another run.dir"
        )
    found = changes(recipe(old, manifest.fingerprint), recipe(job.config, job.data.fingerprint))
    listing = "".join(f"\n  {change}" for change in found)
    if not all(change.acceptable for change in found):
        raise CheckpointError(
            f"{folder} was trained with another recipe or corpus:{listing}\n"
            "Restore the old settings to continue it, or set another run.dir for a new run"
        )
    train = job.config.train
    if (train.epochs or train.samples) and (old.train.global_batch, old.train.rampup) != (
        train.global_batch,
        train.rampup,
    ):
        raise CheckpointError("the batch cannot change in a run measured in epochs or samples; set train.steps")
    if found and not (branched or job.config.run.accept_changes):
        raise CheckpointError(
            f"{folder} was trained with other settings:{listing}\n"
            "Add run.accept_changes=true to continue with the new ones, or set another run.dir for a new run"
        )
    progress = Progress.from_json(manifest.progress)
    if old.data.weights != job.config.data.weights:
        earlier = job.task.load(replace(job.config, data=replace(job.config.data, weights=old.data.weights)))
        if isinstance(earlier.train, Stream):
            taken = earlier.train.continuing(progress.blend_origin).taken(progress.samples)
            progress = replace(progress, blend_origin=taken)
    return Origin(folder, progress, found, branched)
