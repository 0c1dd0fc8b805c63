"""A run, as its driver sees it. The same object serves Ray and torchrun."""

import contextlib
import math
import time
import uuid
from dataclasses import dataclass, replace

from raymega.checkpoint.manifest import verify
from raymega.checkpoint.store import Store, run_of
from raymega.config.recipe import recipe
from raymega.engine.job import Job
from raymega.engine.messages import Busy, Ended, Event, File, Loaded, Message, Metrics, Part, Start
from raymega.errors import DamagedCheckpoint, Interrupted, TrainingError
from raymega.keys import derive
from raymega.run.commits import Commits
from raymega.run.folder import describe_run, read_info
from raymega.run.kernels import last_kernels, masks_differ
from raymega.run.lock import RunLock
from raymega.run.record import METRICS, Recorder
from raymega.run.resume import Origin, find_origin
from raymega.storage import place
from raymega.tracking.journal import read_records
from raymega.tracking.mlflow import MlflowReporter, tracking_uri
from raymega.tracking.pulse import PulseReporter


@dataclass(frozen=True)
class Summary:
    """How a run stands when `raymega.train` returns."""

    dir: str
    step: int
    finished: bool  # false if it stopped at run.stop_at_step or run.stop_after_minutes
    metrics: dict[str, float | None]  # the last value of each
    checkpoint: str
    tracking_uri: str | None


class Run:
    def __init__(self, job: Job, lock: RunLock) -> None:
        self.job, self.dir = job, place(job.config.run.dir)
        self.store, self._damaged = Store(self.dir), dict[int, str]()
        info = read_info(self.dir)
        self._origin: Origin = find_origin(job, self._damaged, info.rewind_before if info else None)
        self.recipe = recipe(job.config, job.data.fingerprint)
        resumed = self._origin.folder is not None and not self._origin.branched
        self.info = describe_run(self.dir, job, f"{derive(repr(self.recipe)):016x}", resumed)
        self.recorder = Recorder(self.dir, lock.held)
        self.commits = Commits(job, self.store, lock, self.recorder)
        self.tracking_uri = tracking_uri(str(self.dir)) if job.config.run.mlflow else None
        self.mlflow: MlflowReporter | None = None
        self.pulse: PulseReporter | None = None
        self.step = self._origin.progress.step
        self.ranks: list[dict[str, object]] = []  # where each runs, if the launcher knows
        self._workers, self._lost_steps = 0, 0
        self._last_step_at = time.time()
        self._returning: tuple[int, str] | None = None  # the old size, until the first step after a restart
        self._cause, self._micro_batch = "", 0
        self._micro_batch_limit: int | None = None
        self._deadline = time.monotonic() + 60 * (job.config.run.stop_after_minutes or math.inf)
        self._announced: set[str] = set()
        self._kernels: dict[str, str] | None = None  # of the last start

    def is_complete(self) -> bool:
        """Whether a sound checkpoint already reaches the last step, so that no worker need start."""
        origin = self._origin
        if origin.folder is None or origin.branched or origin.progress.step < self.job.last_step:
            return False
        try:
            verify(origin.folder)
        except DamagedCheckpoint as error:
            self._damaged[origin.progress.step] = str(error)
            return False
        self.commits.begin("", origin.progress.step)
        return True

    def next_start(self) -> Start:
        """Return where the next group of ranks begins. No earlier group may still be running."""
        self._origin = origin = find_origin(self.job, self._damaged, self.info.rewind_before)
        with contextlib.suppress(OSError):  # a lost rank may still hold a file
            self.store.discard_drafts()
        token = uuid.uuid4().hex[:8]
        self.commits.begin(token, origin.progress.step)
        checkpoint = None if origin.folder is None else str(origin.folder)
        seconds_left = self._deadline - time.monotonic()
        rollbacks = self.info.rollbacks
        return Start(
            token, origin.progress, checkpoint, origin.branched, rollbacks, self._micro_batch_limit, seconds_left
        )

    def shrink_micro_batch(self) -> bool:
        """After running out of memory: halve an automatic micro-batch, and return whether there was one to halve."""
        if self.job.config.layout.micro_batch != "auto" or self._micro_batch < 2:
            return False
        self._micro_batch_limit = self._micro_batch = self._micro_batch // 2
        self.disrupted("out_of_memory", f"A worker ran out of memory; trying a micro-batch of {self._micro_batch}.")
        return True

    def handle(self, message: Message) -> None:
        if isinstance(message, Metrics):
            self._metrics(message)
        elif isinstance(message, Part):
            self.commits.add(message)
        elif isinstance(message, File):
            (self.dir / message.name).write(message.data)
            if message.attach and self.mlflow is not None:
                self.mlflow.attach_file((self.dir / message.name).name, message.data)
        elif isinstance(message, Busy) and self.pulse is not None:
            self.pulse.busy(message.activity)
        elif isinstance(message, Event):
            self.recorder.event(message.kind, message.message, **message.details)
        elif isinstance(message, Loaded):
            self._loaded(message)

    def ended(self, ended: Ended) -> bool:
        """Take the ranks' reason for stopping, and return whether the run is over."""
        if ended.reason == "damaged":
            self._damaged[ended.step] = ended.detail
        elif ended.reason == "rollback":
            first, last = ended.leave_out
            self.info = replace(self.info, rollbacks=(*self.info.rollbacks, ended.leave_out), rewind_before=first)
            self.info.write(self.dir)
            self.disrupted("rollback", f"{ended.detail}; rolling back, to leave out steps {first} to {last}.")
        elif ended.reason == "done" and self.commits.saved_step < ended.step:
            raise TrainingError(
                f"the checkpoint of step {ended.step} could not be saved ({self.commits.last_error}). "
                f"Once that is put right, the same command continues from step {self.commits.saved_step}"
            )
        return ended.reason == "done"

    def disrupted(self, kind: str, message: str, planned: bool = False, **details: object) -> None:
        """Record why the ranks are about to restart. What it cost is recorded at the next step."""
        self._cause = kind
        (self.recorder.event if planned else self.recorder.warn)(kind, message, step=self.step, **details)

    def interruption(self, signal: int) -> Interrupted:
        saved = max(self.store.steps(), default=0)
        kept = f"saved at step {saved}; the same command continues" if saved else "before the first checkpoint"
        return Interrupted(f"interrupted, {kept}", signal)

    def summary(self) -> Summary:
        metrics = {key: value for record in self.recorder.history() for key, value in record.items()}
        folder = self.store.folder(self.step)
        return Summary(str(self.dir), self.step, self.step >= self.job.steps, metrics, str(folder), self.tracking_uri)

    def _loaded(self, message: Loaded) -> None:
        """Only now is anything discarded: until the ranks have loaded, the checkpoint may yet prove damaged."""
        origin, step = self._origin, self._origin.progress.step
        for damaged in sorted(self._damaged):
            self.recorder.warn("damaged", f"Passing over a damaged checkpoint: {self._damaged[damaged]}", step=damaged)
        self.store.retire_after(step, self._damaged, self.commits.token)
        self._damaged.clear()
        history = self.recorder.history()
        if origin.branched and origin.folder is not None:
            trunk = run_of(origin.folder)
            history = () if trunk is None else read_records(trunk / METRICS)
        later = self.recorder.rewind(step, history)
        lost = [] if origin.branched else [record for record in later if "loss" in record]
        self._lost_steps += len(lost)
        if self.info.rewind_before is not None:
            self.info = replace(self.info, rewind_before=None)
            self.info.write(self.dir)
        if changes := [str(change) for change in origin.changes if str(change) not in self._announced]:
            self._announced.update(changes)
            self.recorder.warn("change", f"From step {step + 1}: {'; '.join(changes)}", step=step, changes=changes)
        self._warn_of_kernels(message, step)
        verb = "Branching" if origin.branched else "Resuming"
        how = "Starting" if origin.folder is None else f"{verb} from step {step} ({origin.folder})"
        self.recorder.event(
            "start",
            f"{how}: {message.summary}.",
            step=step,
            workers=message.workers,
            ranks=self.ranks,
            kernels=message.kernels,
            lost_steps=len(lost),
            lost_worker_seconds=sum(record["seconds"] * record["workers"] for record in lost),
            lost_until=max((record["time"] for record in lost), default=None),
            weights=self.job.config.data.weights,
            blend_origin=origin.progress.blend_origin,
            fingerprint=self.job.data.fingerprint,
        )
        if self._workers and self._returning is None:
            self._returning = (self._workers, self._cause)
        self.step, self._workers, self._micro_batch = step, message.workers, message.micro_batch

    def _warn_of_kernels(self, message: Loaded, step: int) -> None:
        before = self._kernels or (last_kernels(self.recorder.events(), self.job.config) if step else None)
        warnings = [warning for warning in message.warnings if warning not in self._announced]
        if step and before and masks_differ(before, message.kernels, self.job.model):
            warnings.append(
                f"From step {step + 1} dropout draws other masks, because the kernels are not those that the run had "
                f"({before['attention']} attention, {before['dropout']} dropout). Its samples stay the same."
            )
        if warnings:
            self.recorder.warn("kernels", " ".join(warnings), step=step)
        self._announced.update(message.warnings)
        self._kernels = message.kernels

    def _metrics(self, message: Metrics) -> None:
        record = message.record
        self.recorder.metrics(record)
        if "loss" not in record:
            self.commits.evaluated(record)
            return
        if self._returning is not None:
            (before, cause), seconds = self._returning, record["time"] - self._last_step_at - record["seconds"]
            what = f"Resized from {before} to {self._workers} workers" if before != self._workers else "Restarted"
            self.recorder.event(
                "resize" if before != self._workers else "restart",
                f"{what}: {max(0.0, seconds):.1f} s without training, {self._lost_steps} step(s) to repeat.",
                step=record["step"],
                cause=cause,
                workers_before=before,
                workers=self._workers,
                seconds=max(0.0, seconds),
                lost_steps=self._lost_steps,
            )
        self.step, self._last_step_at, self._returning, self._lost_steps = record["step"], record["time"], None, 0
