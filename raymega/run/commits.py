"""Turning the ranks' parts into committed checkpoints."""

import time
from collections import defaultdict

from raymega.checkpoint.manifest import Manifest, StoredTensor
from raymega.checkpoint.store import Store
from raymega.config.decode import encode
from raymega.data.signature import check_unchanged
from raymega.errors import DataError
from raymega.job.job import Job, Replay
from raymega.job.messages import ShardWritten
from raymega.run.record import Recorder
from raymega.tracking.reporter import Record, scores


class Commits:
    """The metrics are made durable before each commit, so a resumed run's record never has a hole."""

    def __init__(self, job: Job, store: Store, recorder: Recorder) -> None:
        self.job, self.store, self.recorder = job, store, recorder
        self.last_error, self._evaluated = "", False
        self.diverged = False  # whether the last save held a value that is not finite
        self.begin("", 0)

    def begin(self, token: str, step: int, replay: Replay | None = None) -> None:
        """Expect parts from a new group of ranks, which starts from `step`."""
        self.token, self.saved_step = token, step
        self.config = self.job.during(replay).config
        self._parts: dict[int, list[ShardWritten]] = defaultdict(list)
        self._evaluations: dict[int, Record] = {}

    def evaluated(self, record: Record) -> None:
        run, first = self.job.config.run, not self._evaluated
        if first and run.keep_best and run.best_metric not in record:
            known = ", ".join(scores(record))
            self.recorder.warn("best_metric", f"run.best_metric={run.best_metric} is none of {known}; no best is kept.")
        self._evaluated = True
        self._evaluations[record["step"]] = scores(record)

    def add(self, part: ShardWritten) -> None:
        step = part.progress.step
        self._parts[step].append(part)
        if len(self._parts[step]) < part.num_ranks:
            return
        parts = sorted(self._parts.pop(step), key=lambda part: part.rank)
        self.diverged = any(part.diverged for part in parts)
        errors = [f"rank {part.rank}: {part.error}" for part in parts if part.error]
        try:
            if errors:
                raise OSError(errors[0])
            self.recorder.sync()
            check_unchanged(self.job.data)
            folder = self.store.commit(self._manifest(parts), self.token)
        except DataError:
            self.store.discard(step, self.token)
            raise
        except OSError as error:
            self.last_error = str(error)
            self.store.discard(step, self.token)
            self.recorder.warn("save_failed", f"The checkpoint of step {step} was not saved: {error}", step=step)
            return
        self.saved_step, self.last_error = step, ""
        costs = {name: max(getattr(part, name) for part in parts) for name in ("stall_seconds", "seconds")}
        size = sum(part.size for part in parts)
        self.recorder.event("checkpoint", f"Saved {folder}", step=step, path=str(folder), bytes=size, **costs)
        try:
            guard = self.job.config.train.guard
            self.store.prune(self.job.config.run, step - guard.rollback_steps if guard.spike == "rollback" else None)
        except OSError as error:
            self.recorder.warn("prune_failed", f"Old checkpoints could not be deleted: {error}", step=step)

    def _manifest(self, parts: list[ShardWritten]) -> Manifest:
        tensors: dict[str, StoredTensor] = {}
        for part in parts:
            for name, tensor in part.tensors.items():
                tensors.setdefault(name, StoredTensor(tensor.shape, tensor.dtype, [])).boxes.extend(tensor.boxes)
        progress = parts[0].progress
        metrics = dict(self._evaluations.get(progress.step, {}))
        self._evaluations = {step: record for step, record in self._evaluations.items() if step > progress.step}
        files = {part.file: part.size for part in parts}
        config = encode(self.config)
        return Manifest(config, self.job.data.fingerprint, progress.to_json(), metrics, time.time(), files, tensors)
