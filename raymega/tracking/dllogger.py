"""Copies a run's metrics to a file in the format of NVIDIA's dllogger."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from itertools import chain
from typing import Any

from raymega.storage.paths import StoragePath
from raymega.tracking.backlog import MetricsReader
from raymega.tracking.journal import Journal
from raymega.tracking.reporter import Record, Status

PREFIX = b"DLLL "


class DlloggerReporter:
    """At each start the file is made to agree with `history`, so it has every step once."""

    def __init__(
        self,
        file: StoragePath,
        params: Mapping[str, Any],
        epoch_size: int,
        history: MetricsReader,
        step: int,
        warn: Callable[[str], None],
    ) -> None:
        self._file = file
        self._params = dict(params)
        self._epoch_size = epoch_size
        self._history = history
        self._warn = warn
        self._journal: Journal | None = None
        self._began = time.time()
        self._samples = 0
        self._epoch = 0
        self._last_at = self._began
        try:
            if _is_foreign(file):
                warn(f"run.dllogger: {file} exists and is no dllogger file, so it is left alone; name another file.")
            else:
                self._journal = Journal(file, PREFIX, _step_of)
        except OSError as error:
            warn(f"run.dllogger: {file} cannot be written ({error}); training goes on without it.")
        self._catch_up(step)

    def metrics(self, record: Record) -> None:
        if self._journal:
            self._journal.append(self._entry(record))

    def event(self, record: Record) -> None:
        if record["event"] == "start":  # the history has just been cut back to the checkpoint
            self._catch_up(record["step"])

    def close(self, status: Status) -> None:
        if self._journal is None:
            return
        try:
            summary = self._summary() if status in ("finished", "stopped") else None
            if summary:
                self._journal.append(self._line(time.time(), [], summary))
        finally:
            self._journal.close()

    def _catch_up(self, step: int) -> None:
        """Keep what the file has up to `step`, if that is this run's, and add the rest from the history."""
        if (journal := self._journal) is None:
            return
        first = next(iter(self._history(None)), {})
        self._began = first.get("time", self._began) - first.get("seconds", 0)
        self._samples = self._epoch = 0
        head = self._line(self._began, "PARAMETER", {"Config": [self._params], "SEED": self._params.get("train.seed")})
        try:
            stored = next(journal.records(), {})
            kept = 0.0
            if stored.get("data") == json.loads(json.dumps(head["data"])):  # and not another program's or recipe's
                journal.rewind(step)  # which drops a summary
                kept = _step_of(next(journal.newest_first(), head)) - 1  # the last step may lack its evaluation
            if kept < 2:
                journal.replace(chain([head], map(self._entry, self._history(None))))
                return
            self._began = float(stored["timestamp"])
            journal.rewind(kept)
            for record in self._history(int(kept) - 1):
                entry = self._entry(record)  # that of step `kept` only sets the count of samples
                if record["step"] > kept:
                    journal.append(entry)
        except OSError as error:
            self._journal = None
            journal.close()
            self._warn(f"run.dllogger: {self._file} cannot be written ({error}); training goes on without it.")

    def _summary(self) -> dict[str, Any]:
        seconds = 0.0
        last_at = self._began
        step = {}
        scores = {}
        for record in self._history(None):
            last_at = record.get("time", last_at)
            if "loss" in record:
                seconds += record["seconds"]
                step = dict(record)
            else:
                scores = _scores(record)
        if not seconds:
            return {}
        return {
            "e2e_train_time": last_at - self._began,
            "training_sequences_per_second": step["samples"] / seconds,
            "final_loss": step["loss"],
            "raw_train_time": seconds,
            **scores,
        }

    def _entry(self, record: Record) -> Record:
        self._last_at = record.get("time", self._last_at)
        if "loss" in record:
            batch = record["samples"] - self._samples
            seconds = record["seconds"]
            self._epoch = self._samples // self._epoch_size
            self._samples = record["samples"]
            data = {
                "average_loss": record["loss"],
                "step_loss": record["loss"],
                "learning_rate": record["lr"],
                "average_training_time_step": seconds,
                "average_perf_per_step": batch / seconds if seconds else None,
            }
        else:
            data = _scores(record)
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


def _step_of(line: Record) -> float:
    """The parameters come before every step, and the summary after."""
    if line["step"] == "PARAMETER":
        return -1
    return line["step"][-1] if line["step"] else math.inf


def _scores(record: Record) -> dict[str, Any]:
    return {"F1" if key == "f1" else key: value for key, value in record.items() if key not in ("step", "time")}


def _is_foreign(file: StoragePath) -> bool:
    with contextlib.suppress(FileNotFoundError), file.reader() as reader:
        return reader.read(len(PREFIX)) != PREFIX
    return False
