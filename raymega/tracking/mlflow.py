"""A mirror of a run's record in MLflow, kept by a background thread that training never waits for."""

import json
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymega.tracking.backlog import BATCH_VALUES, Backlog, Value
from raymega.tracking.reporter import Record, Status

if TYPE_CHECKING:
    from mlflow import MlflowClient

IDENTITY_TAG = "raymega.identity"
STATUS_TAG = "raymega.status"
FLUSH_SECONDS = 2.0
CLOSE_SECONDS = 45.0  # for a store that answers
CLOSE_SECONDS_IN_OUTAGE = 5.0

_LONGEST_RETRY_SECONDS = 30.0
_BATCH_FIELDS = 100  # MLflow's limit on the parameters, or tags, of a request
_LONGEST_TEXT = 5000
_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "interrupted": "KILLED"}
# MLflow takes these from the environment alone. Its own retries would hide an outage for minutes.
_DEFAULT_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def tracking_uri(run_dir: str) -> str:
    """Return MLFLOW_TRACKING_URI, or else an SQLite store that the run shares with the runs beside it."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    folder = Path(os.path.abspath(os.path.expanduser(run_dir)))
    candidates = [] if "://" in run_dir else [folder.parent, folder]
    return f"{_SQLITE}{next(filter(_can_hold_store, candidates), Path.cwd()) / 'mlflow.db'}"


def _can_hold_store(folder: Path) -> bool:
    if re.search(r"\?|%[0-9a-fA-F]{2}", str(folder)):  # These mean something else in a database URL.
        return False
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    store = folder / "mlflow.db"
    return os.access(nearest, os.W_OK | os.X_OK) and (not os.path.exists(store) or os.access(store, os.W_OK))


class MlflowReporter:
    """Keeps the one MLflow run tagged with `identity` in step with metrics.jsonl, across restarts and outages.

    `history` reads that file, and holds every line by the time it is reported. It and `warn` are called from the
    background thread. `parent` is the identity of the run to nest this one under.
    """

    def __init__(
        self,
        *,
        uri: str,
        experiment: str,
        name: str,
        identity: str,
        params: Mapping[str, Any],
        tags: Mapping[str, str],
        history: Callable[[], Iterable[Record]],
        warn: Callable[[str], None],
        parent: str | None = None,
    ) -> None:
        _configure()
        self._run = _Run(uri, experiment, name, identity, params, parent)
        self._files: list[tuple[str, bytes]] = []  # unsent
        self._place = _without_password(uri)
        self._warn = warn
        self._backlog = Backlog(history)
        self._lock = threading.Lock()
        self._tags = dict(tags)  # unsent
        self._status: Status | None = None
        self._closing = threading.Event()
        self._failing = self._warned = self._complete = self._abandoned = False
        self._thread = threading.Thread(target=self._work, name="raymega-mlflow", daemon=True)
        self._thread.start()

    def metrics(self, record: Record) -> None:
        self._backlog.add(record)

    def event(self, record: Record) -> None:
        if record["event"] == "start":
            self._backlog.rewind(record.get("step", 0))
        with self._lock:
            self._tags.update(_event_tags(record))

    def attach_file(self, name: str, data: bytes) -> None:
        self._files.append((name, data))

    def close(self, status: Status) -> None:
        """Set the final status and send what is left, waiting no longer than `CLOSE_SECONDS`."""
        if self._closing.is_set():
            return
        self._status = status
        self._closing.set()
        self._thread.join(CLOSE_SECONDS_IN_OUTAGE)
        if not self._failing:
            self._thread.join(CLOSE_SECONDS - CLOSE_SECONDS_IN_OUTAGE)
        self._abandoned = True
        if not self._complete:
            self._warn(
                f"MLflow at {self._place} lacks part of this run. metrics.jsonl has all of it, "
                "and the same command again sends the rest."
            )

    def _work(self) -> None:
        pause = FLUSH_SECONDS
        while not self._abandoned:
            last = self._closing.is_set()
            succeeded = self._flush()
            if last:
                self._complete = succeeded
                return
            pause = FLUSH_SECONDS if succeeded else min(2 * pause, _LONGEST_RETRY_SECONDS)
            self._closing.wait(pause)

    def _flush(self) -> bool:
        try:
            if (self._failing or not self._run.id) and (marks := self._run.attach()) is not None:
                self._backlog.restart(marks)
            self._failing = False
            while not self._abandoned and self._send_some():
                pass
        except Exception as error:  # Whatever is wrong with the store, training goes on.
            self._failing = True
            if not self._warned and not self._abandoned:
                self._warned = True
                self._warn(
                    f"MLflow at {self._place} is unreachable ({_reason(error)}). "
                    "Training goes on, and the metrics follow when it is back."
                )
        return not self._failing

    def _send_some(self) -> bool:
        """Send a batch of each kind. Return whether more is waiting."""
        # First, so that the status is true even if time runs out on a long backlog.
        self._run.set_status(self._status)
        with self._lock:
            tags = dict(islice(self._tags.items(), _BATCH_FIELDS))
        if tags:
            self._run.log_tags(tags)
            with self._lock:
                self._tags = {key: value for key, value in self._tags.items() if tags.get(key) != value}
        while self._files:
            self._run.log_file(*self._files[0])
            del self._files[0]
        if values := self._backlog.batch():
            self._run.log_values(values)
            self._backlog.sent()
        return len(tags) == _BATCH_FIELDS or len(values) == BATCH_VALUES


class _Run:
    """The requests to MLflow. Any of them may raise, and any may be repeated."""

    _client: "MlflowClient"

    def __init__(
        self, uri: str, experiment: str, name: str, identity: str, params: Mapping[str, Any], parent: str | None
    ) -> None:
        self.id, self._parent = "", parent
        self._uri, self._experiment, self._name, self._identity = uri, experiment, name, identity
        self._params = {_key(key): _text(value) for key, value in params.items()}
        self._status = ""  # as the store has it

    def attach(self) -> dict[str, int] | None:
        """Find or create the run. Return the highest step of each of its metrics, unless it is the run in use."""
        from mlflow import MlflowClient

        if store := _sqlite_file(self._uri):
            _create_store(store)
        self._client = MlflowClient(self._uri)
        experiment = self._experiment_id(store)
        if (run := self._find(experiment, self._identity)) is None:
            tags = {IDENTITY_TAG: self._identity}
            if self._parent is not None:
                if (parent := self._find(experiment, self._parent)) is None:
                    raise LookupError("the sweep's own run is not there yet")
                tags["mlflow.parentRunId"] = parent.info.run_id
            run = self._client.create_run(experiment, None, tags, self._name)
        self._status = ""
        if run.info.run_id == self.id:
            return None
        self._log_params(run.info.run_id, run.data.params, run.data.tags)
        self.id = run.info.run_id
        return {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def set_status(self, status: Status | None) -> None:
        name = status or "running"
        if name == self._status:
            return
        if status:
            self._client.set_terminated(self.id, _STATUSES[status])
        else:
            self._client.update_run(self.id, "RUNNING")
        self.log_tags({STATUS_TAG: name})
        self._status = name

    def log_tags(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        batch = [RunTag(_key(key), _text(value)) for key, value in tags.items()]
        self._client.log_batch(self.id, tags=batch, synchronous=True)

    def log_values(self, values: Iterable[Value]) -> None:
        from mlflow.entities import Metric

        batch = [Metric(key, value, timestamp_ms, step) for key, value, timestamp_ms, step in values]
        self._client.log_batch(self.id, metrics=batch, synchronous=True)

    def log_file(self, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="raymega-mlflow-") as scratch:
            Path(scratch, name).write_bytes(data)
            self._client.log_artifact(self.id, str(Path(scratch, name)))

    def _find(self, experiment: str, identity: str) -> Any:
        query = f"tags.`{IDENTITY_TAG}` = '{identity}'"
        found = self._client.search_runs([experiment], query, max_results=1, order_by=["attributes.start_time ASC"])
        return found[0] if found else None

    def _log_params(self, run_id: str, stored: Mapping[str, str], tags: Mapping[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        new = [Param(key, value) for key, value in self._params.items() if key not in stored]
        # MLflow refuses to change a parameter, so a tag holds its present value.
        changed = [
            RunTag(f"changed.{key}", value)
            for key, value in self._params.items()
            if tags.get(f"changed.{key}", stored.get(key, value)) != value
        ]
        self._client.log_batch(run_id, params=new, tags=changed, synchronous=True)

    def _experiment_id(self, store: Path | None) -> str:
        from mlflow.exceptions import MlflowException

        if (experiment := self._client.get_experiment_by_name(self._experiment)) is None:
            try:
                return self._client.create_experiment(self._experiment, _artifact_root(store) if store else None)
            except MlflowException:
                # Another run may have created it just now.
                if (experiment := self._client.get_experiment_by_name(self._experiment)) is None:
                    raise
        return str(experiment.experiment_id)


def _configure() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name, value in _DEFAULT_SETTINGS.items():
        os.environ.setdefault(name, value)


def _sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(_SQLITE):
        return None
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute()


def _artifact_root(store: Path) -> str:
    return store.with_name("mlflow-artifacts").as_uri()


def _create_store(path: Path) -> None:
    """Make a new store appear whole. MLflow migrates in place, and a second process or a kill would ruin it."""
    if path.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with tempfile.TemporaryDirectory(prefix="raymega-mlflow-") as scratch:
        SqlAlchemyStore(f"{_SQLITE}{scratch}/new.db", _artifact_root(path)).engine.dispose()
        try:
            shutil.copyfile(f"{scratch}/new.db", draft)
            _publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, this never replaces a store that someone else has begun to use.
    except OSError:
        if not path.exists():  # a file system without hard links
            draft.rename(path)


def _event_tags(record: Record) -> dict[str, str]:
    if record["event"] == "checkpoint":
        return dict.fromkeys([f"checkpoint.step-{record['step']:06}", "checkpoint.latest"], str(record["path"]))
    moment = datetime.fromtimestamp(record.get("time", time.time()), UTC)
    return {f"event.{moment:%Y%m%d-%H%M%S.%f}.{record['event']}": str(record.get("message", ""))}


def _key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)[:240]


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()[:_LONGEST_TEXT]


def _without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _reason(error: BaseException) -> str:
    """Name the first cause, which is short, rather than the layers of HTTP client around it."""
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    return _without_password(str(error).strip().partition("\n")[0])[:200] or type(error).__name__
