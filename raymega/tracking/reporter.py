"""What every mirror of a run's record implements."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

Record = Mapping[str, Any]
# stopped: at run.stop_at_step or run.stop_after_minutes. interrupted: by a signal, after saving.
Status = Literal["finished", "stopped", "interrupted", "failed"]


class Reporter(Protocol):
    """Receives each line of the record as it is written. No method may block for long."""

    def metrics(self, record: Record) -> None:
        """Take a line of metrics.jsonl. After a restart, steps since the last checkpoint come again."""

    def event(self, record: Record) -> None:
        """Take a line of events.jsonl: `event`, `time`, `message` and details."""

    def close(self, status: Status) -> None: ...


def scores(record: Record) -> dict[str, Any]:
    """Return the metrics in an evaluation's line."""
    return {key: value for key, value in record.items() if key not in ("step", "time", "eval_seconds")}
