"""A mirror of the record in the format of NVIDIA's dllogger."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from raymega.storage import Place
from raymega.tracking.journal import Journal
from raymega.tracking.reporter import Record, Status

PREFIX = b"DLLL "


class DlloggerReporter:
    """The file is written anew from `history` at each start, so it has every step once."""

    def __init__(
        self,
        file: Place,
        params: Mapping[str, Any],
        epoch_size: int,
        history: Callable[[], Iterable[Record]],
        warn: Callable[[str], None],
        owned: Callable[[], bool] = lambda: True,
    ) -> None:
        self._file, self._params, self._epoch_size = file, dict(params), epoch_size
        self._history, self._warn = history, warn
        self._journal: Journal | None = None
        self._began = time.time()
        self._reset()
        try:
            if _is_foreign(file):
                warn(f"run.dllogger: {file} exists and is no dllogger file, so it is left alone; name another file.")
            else:
                self._journal = Journal(file, owned, PREFIX)
        except OSError as error:
            warn(f"run.dllogger: {file} cannot be written ({error}); training goes on without it.")
        self._rewrite()

    def metrics(self, record: Record) -> None:
        if self._journal:
            self._journal.append(self._entry(record))

    def event(self, record: Record) -> None:
        if record["event"] == "start":  # the history has just been cut back to the checkpoint
            self._rewrite()

    def close(self, status: Status) -> None:
        if self._journal is None:
            return
        if status in ("finished", "stopped") and self._seconds:
            summary = {
                "e2e_train_time": self._last_at - self._began,
                "training_sequences_per_second": self._samples / self._seconds,
                "final_loss": self._loss,
                "raw_train_time": self._seconds,
            }
            self._journal.append(self._line(time.time(), [], summary | self._scores))
        self._journal.close()

    def _reset(self) -> None:
        self._samples, self._seconds, self._last_at, self._epoch = 0, 0.0, self._began, 0
        self._loss: float | None = None
        self._scores: dict[str, Any] = {}

    def _rewrite(self) -> None:
        if self._journal is None:
            return
        records = list(self._history())
        if records:
            self._began = min(self._began, records[0].get("time", self._began) - records[0].get("seconds", 0))
        self._reset()
        head = self._line(self._began, "PARAMETER", {"Config": [self._params], "SEED": self._params.get("train.seed")})
        try:
            self._journal.replace([head, *map(self._entry, records)])
        except OSError as error:
            journal, self._journal = self._journal, None
            journal.close()
            self._warn(f"run.dllogger: {self._file} cannot be written ({error}); training goes on without it.")

    def _entry(self, record: Record) -> Record:
        self._last_at = record.get("time", self._last_at)
        if "loss" in record:
            batch, seconds = record["samples"] - self._samples, record["seconds"]
            self._epoch, self._samples = self._samples // self._epoch_size, record["samples"]
            self._seconds, self._loss = self._seconds + seconds, record["loss"]
            data = {
                "average_loss": self._loss,
                "step_loss": self._loss,
                "learning_rate": record["lr"],
                "average_training_time_step": seconds,
                "average_perf_per_step": batch / seconds if seconds else None,
            }
        else:
            scores = {key: value for key, value in record.items() if key not in ("step", "time")}
            data = self._scores = {"F1" if key == "f1" else key: value for key, value in scores.items()}
        return self._line(self._last_at, [self._epoch, record["step"]], data)

    def _line(self, at: float, step: str | list[int], data: Mapping[str, Any]) -> Record:
        return {
            "timestamp": f"{at:.6f}",
            "datetime": datetime.fromtimestamp(at).isoformat(" ", "microseconds"),
            "elapsedtime": f"{at - self._began:.6f}",
            "type": "LOG",
            "step": step,
            "data": data,
        }


def _is_foreign(file: Place) -> bool:
    with contextlib.suppress(FileNotFoundError), file.reader() as reader:
        return reader.read(len(PREFIX)) != PREFIX
    return False
