"""The record of a run, in metrics.jsonl and events.jsonl, and its mirrors."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from raymega.storage import Place
from raymega.tracking.journal import Journal
from raymega.tracking.reporter import Record, Reporter, Status

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"


class Recorder:
    def __init__(self, run_dir: Place, owned: Callable[[], bool] = lambda: True) -> None:
        self._metrics, self._events = Journal(run_dir / METRICS, owned), Journal(run_dir / EVENTS, owned)
        self.reporters: list[Reporter] = []
        self._lock = threading.Lock()  # mirrors warn from their own threads

    def history(self) -> Iterable[Record]:
        return self._metrics.records()

    def events(self) -> Iterable[Record]:
        return self._events.records()

    def metrics(self, record: Record) -> None:
        self._metrics.append(record)
        for reporter in self.reporters:
            reporter.metrics(record)

    def event(self, kind: str, message: str, **details: Any) -> None:
        record = {"event": kind, "time": time.time(), "message": message, **details}
        with self._lock:
            self._events.append(record)
        for reporter in self.reporters:
            reporter.event(record)

    def warn(self, kind: str, message: str, **details: Any) -> None:
        self.event(kind, message, level="warning", **details)

    def rewind(self, step: int, history: Iterable[Record]) -> list[Record]:
        """Make the metrics those of `history` up to `step`, and return the later lines."""
        records = list(history)
        self._metrics.replace(record for record in records if record["step"] <= step)
        return [record for record in records if record["step"] > step]

    def sync(self) -> None:
        self._metrics.sync()
        with self._lock:
            self._events.sync()

    def close(self, status: Status) -> None:
        for reporter in reversed(self.reporters):  # the console is first, and the others may have a last word
            reporter.close(status)
        self._metrics.close()
        self._events.close()
