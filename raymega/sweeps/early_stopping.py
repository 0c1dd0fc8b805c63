"""Watching one trial's record, and ending the trial when it trails or diverges."""

import math
from collections.abc import Callable

from raymega.sweeps.rungs import passes
from raymega.sweeps.trials import Trial, TrialStatus, TrialStore
from raymega.tracking.reporter import Record, Status, scores

_BAD_STEPS = 5  # in a row
_BLOW_UP = 3.0  # times the first loss


class EarlyStopper:
    """A `Reporter`. It keeps `trial` current in the store, and calls `stop` once its status is decided."""

    steers_the_run = True  # so its failure fails the trial, where another reporter's is only a warning

    def __init__(
        self, trial: Trial, store: TrialStore, rungs: dict[int, int], reduction: int, stop: Callable[[], None]
    ) -> None:
        self.trial = trial
        self.store = store
        self.rungs = rungs  # each rung's samples, by the step at which this trial reaches it
        self.reduction = reduction
        self.stop = stop
        self._bad_steps = 0

    def metrics(self, record: Record) -> None:
        if "loss" in record:
            self.trial.steps = record["step"]
            self.trial.samples = record["samples"]
        if self.trial.status != "pending":
            return
        if "loss" in record:
            self._step(record)
        elif self.store.metric not in record:
            known = ", ".join(scores(record))
            self._end("invalid", f"sweep.metric={self.store.metric} is none of {known}")
        elif record[self.store.metric] is None:
            self._end("diverged", f"{self.store.metric} is not finite at step {record['step']}")
        elif (record["valid_loss"] or 0) > _BLOW_UP * (self.trial.first_loss or math.inf):
            self._end("diverged", f"the validation loss had blown up by step {record['step']}")
        else:
            self._evaluation(record["step"], record[self.store.metric])

    def event(self, record: Record) -> None:
        pass

    def close(self, status: Status) -> None:
        pass

    def _step(self, record: Record) -> None:
        loss = record["loss"]
        self.trial.first_loss = self.trial.first_loss or loss
        if loss is None and "loss_scale" in record:
            return  # an overflow; the guard knows when those have gone on too long
        bad = loss is None or loss > _BLOW_UP * (self.trial.first_loss or loss)
        self._bad_steps = self._bad_steps + 1 if bad else 0
        if self._bad_steps >= _BAD_STEPS:
            self._end("diverged", f"the loss blew up at step {record['step'] - _BAD_STEPS + 1}")

    def _evaluation(self, step: int, score: float) -> None:
        self.trial.score = score
        if step in self.rungs:
            rung = str(self.rungs[step])
            sign = self.store.sign
            self.trial.rungs[rung] = score
            peers = [t for t in self.store.trials() if t.number != self.trial.number and t.status != "diverged"]
            others = [peer.rungs[rung] for peer in peers if rung in peer.rungs]
            if not passes(sign * score, [sign * other for other in others], self.reduction):
                self._end("stopped", f"it trailed at {rung} samples")
                return
        self.store.save(self.trial)

    def _end(self, status: TrialStatus, note: str) -> None:
        self.trial.status = status
        self.trial.note = note
        self.store.save(self.trial)
        self.stop()
