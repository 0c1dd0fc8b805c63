"""The record of a run, in metrics.jsonl and events.jsonl, and the reporters that get each line."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from raymega.errors import LostFolder
from raymega.run.generated import GeneratedLog
from raymega.storage.paths import StoragePath
from raymega.tracking.journal import Journal
from raymega.tracking.reporter import Record, Reporter, Status

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
_RECENT_LINES = 1000


class RunRecorder:
    def __init__(self, run_dir: StoragePath, contested: bool = False) -> None:
        """`contested` says that the previous driver may still be alive, and in the middle of a line."""
        self._metrics = Journal(run_dir / METRICS)
        self._events = Journal(run_dir / EVENTS)
        if contested:
            self._metrics.detach()
            self._events.detach()
        self.generated = GeneratedLog(run_dir, contested)
        self.reporters: list[Reporter] = []
        self._consumed: tuple[int, int | None] = (0, 0)  # a step, and the tokens up to it if they are known
        self._failed: list[Reporter] = []
        self._lock = threading.Lock()  # reporters warn from their own threads

    @property
    def size(self) -> int:
        """The size of metrics.jsonl, in bytes."""
        return self._metrics.size

    def history(self, after: int | None = None) -> Iterable[Record]:
        return self._metrics.records(after)

    def recent(self) -> list[Record]:
        """Return the last evaluation and the last lines, oldest first."""
        lines = list(islice(self._metrics.newest_first(), _RECENT_LINES))
        if all("loss" in line for line in lines):
            lines += islice(self._metrics.newest_first(b'"valid_loss"'), 1)
        return lines[::-1]

    def events(self) -> Iterable[Record]:
        return self._events.records()

    def latest(self, kind: str) -> Record | None:
        return next(self.newest_first(kind), None)

    def newest_first(self, kind: str) -> Iterator[Record]:
        return (event for event in self._events.newest_first(f'"{kind}"'.encode()) if event.get("event") == kind)

    def metrics(self, record: Record) -> None:
        if "loss" in record and "tokens" in record:
            record = self._with_consumed_tokens(record)
        self._metrics.append(record)
        self._notify(lambda reporter: reporter.metrics(dict(record)), self.reporters)  # one may change it

    def event(self, kind: str, message: str, **details: Any) -> None:
        record = {"event": kind, "time": time.time(), "message": message, **details}
        with self._lock, contextlib.suppress(LostFolder):  # the terminal must still hear why the driver stops
            self._events.append(record)
        self._notify(lambda reporter: reporter.event(dict(record)), self.reporters)

    def warn(self, kind: str, message: str, **details: Any) -> None:
        self.event(kind, message, level="warning", **details)

    def rewind(self, step: int) -> None:
        self._metrics.rewind(step)
        if step < self._consumed[0]:
            self._consumed = (0, 0)
        self.generated.rewind(step)

    def inherit(self, history: Iterable[Record]) -> None:
        """Make the metrics those of another run."""
        self._metrics.replace(history)
        self._consumed = (0, 0)

    def sync(self) -> None:
        self._metrics.sync()
        self.generated.sync()
        with self._lock:
            self._events.sync()

    def close(self, status: Status) -> None:
        # The console is first, and the others may still warn as they close.
        self._notify(lambda reporter: reporter.close(status), self.reporters[::-1])
        self._metrics.close()
        self.generated.close()
        self._events.close()

    def _with_consumed_tokens(self, record: Record) -> Record:
        step, tokens = self._consumed
        if step != record["step"] - 1:
            tokens = self._tokens_up_to(record["step"] - 1)
        if tokens is not None:
            tokens += record["tokens"]
            record = {**record, "consumed_tokens": tokens}
        self._consumed = (record["step"], tokens)
        return record

    def _tokens_up_to(self, step: int) -> int | None:
        """Return None if the record lacks steps, as that of a branch from a lone checkpoint does."""
        last = next(self._metrics.newest_first(b'"loss"'), {})
        if last.get("step") == step and "consumed_tokens" in last:
            return int(last["consumed_tokens"])
        if next(iter(self.history()), {}).get("step", math.inf) > 1:
            return None
        counts = [line["tokens"] for line in self.history() if "loss" in line and "tokens" in line]  # an older record
        return sum(counts) if len(counts) == step else None

    def _notify(self, call: Callable[[Reporter], None], reporters: Iterable[Reporter]) -> None:
        """Call each reporter. One that raises is warned of once, and goes on getting every line."""
        for reporter in reporters:
            try:
                call(reporter)
            except Exception as error:
                if getattr(reporter, "steers_the_run", False):
                    raise
                if isinstance(error, LostFolder):
                    continue  # the run finds that out for itself
                if not any(reporter is each for each in self._failed):
                    self._failed.append(reporter)
                    name = type(reporter).__name__
                    logging.getLogger("raymega").warning(f"{name} failed", exc_info=error)
                    self.warn("reporter", f"{name} raised {error!r}. Training goes on, and this is not said again.")
