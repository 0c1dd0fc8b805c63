"""status.json: how a run stands, rewritten every few seconds. A file that has stopped changing shows a dead driver."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace

from raymega.errors import LostFolder
from raymega.storage.paths import StoragePath
from raymega.storage.retry import with_retries
from raymega.storage.versioned import read_versioned, write_versioned
from raymega.tracking.pace import Pace
from raymega.tracking.reporter import Record, Status, scores

FILE, VERSION = "status.json", 1
BEAT_SECONDS = 3.0
_CLOSE_SECONDS = 10.0  # for a store that is down
# Events after which no step comes until the ranks have started again.
HALTS = ("waiting", "fault", "grow", "drain", "rollback", "out_of_memory", "stopping")


@dataclass
class RunStatus:
    """Times are the driver's."""

    steps: int
    hang_seconds: float
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    time: float = 0.0
    ended: Status | None = None
    error: str = ""
    step: int = 0
    step_time: float = 0.0  # when the last step, evaluation or start was reported
    loss: float | None = None
    evaluation: dict[str, float | None] = field(default_factory=dict)
    tokens_per_second: float | None = None
    step_seconds: float | None = None
    workers: int = 0
    skipped: int = 0  # steps in a row that were not applied
    halt: str = ""  # why there are no ranks
    activity: str = ""  # what the ranks do instead of a step
    save_error: str = ""  # until a save succeeds
    checkpoint_time: float | None = None  # of this driver's last commit


def read_pulse(run_dir: StoragePath) -> RunStatus | None:
    with contextlib.suppress(FileNotFoundError):
        return read_versioned(run_dir / FILE, VERSION, lambda data: RunStatus(**data), "delete it")
    return None


class StatusReporter:
    """`on_beat` is given what was written."""

    def __init__(
        self,
        run_dir: StoragePath,
        pulse: RunStatus,
        history: Iterable[Record],
        on_beat: Callable[[RunStatus], None],
    ) -> None:
        self._file, self._pulse, self._on_beat = run_dir / FILE, pulse, on_beat
        self._pace, self._lock, self._closed = Pace(), threading.Lock(), threading.Event()
        for record in history:
            self.metrics(record)
        pulse.halt = "Starting the workers."
        self._thread = threading.Thread(target=self._beat, name="raymega-pulse", daemon=True)
        self._thread.start()

    def metrics(self, record: Record) -> None:
        with self._lock:
            pulse = self._pulse
            pulse.activity = ""
            if "loss" not in record:
                pulse.evaluation, pulse.step_time = {"step": record["step"], **scores(record)}, time.time()
                return
            self._pace.add(record)
            pulse.step, pulse.step_time, pulse.loss = record["step"], time.time(), record["loss"]
            pulse.workers, pulse.skipped = record["workers"], pulse.skipped + 1 if record.get("skipped") else 0

    def event(self, record: Record) -> None:
        pulse, kind, message = self._pulse, record["event"], record["message"].partition("\n")[0]
        with self._lock:
            if kind == "start":
                self._pace.restart()
                pulse.step, pulse.step_time, pulse.workers = record["step"], time.time(), record["workers"]
                pulse.halt, pulse.activity = "", "Making the first step."
            elif kind in HALTS:
                pulse.halt = message
            elif kind == "save_failed":
                pulse.save_error = message
            elif kind == "checkpoint":
                pulse.save_error, pulse.checkpoint_time = "", record["time"]
            elif kind == "end":
                pulse.error = record.get("error", "")

    def busy(self, activity: str) -> None:
        self._pulse.activity = activity

    def close(self, status: Status) -> None:
        self._closed.set()
        self._thread.join(BEAT_SECONDS)
        self._pulse.ended = status
        self._write(_CLOSE_SECONDS)

    def _beat(self) -> None:
        while not self._closed.is_set():
            self._write(0)
            self._closed.wait(BEAT_SECONDS)

    def _write(self, patience: float) -> None:
        with self._lock:
            rate, seconds = self._pace.rates() or (None, None)
            pulse = replace(self._pulse, time=time.time(), tokens_per_second=rate, step_seconds=seconds)
        with contextlib.suppress(OSError, LostFolder):
            with_retries(lambda: write_versioned(self._file, VERSION, asdict(pulse)), self._file, at_most=patience)
        self._on_beat(pulse)
