"""Opening a run under either launcher: its folder, its mirrors, and its last words."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raymega import __version__
from raymega.errors import CheckpointError, Interrupted, LostFolder
from raymega.job.job import Job
from raymega.job.messages import File
from raymega.ownership.owner import Owner
from raymega.reporting.accounts import account_for_time
from raymega.reporting.history import History
from raymega.reporting.page import render
from raymega.reporting.status import headline
from raymega.run.folder import REPORT, read_info, refuse_foreign
from raymega.run.resume import find_origin
from raymega.run.run import Run
from raymega.storage.paths import storage_path
from raymega.storage.retry import with_retries
from raymega.tracking.console import ConsoleReporter
from raymega.tracking.dllogger import DlloggerReporter
from raymega.tracking.mlflow import MlflowReporter
from raymega.tracking.reporter import Reporter, Status
from raymega.tracking.status_file import RunStatus, StatusReporter, read_status

_REPORT_BYTES = 2**24  # of metrics, about 40,000 steps: reading more would slow every stop and restart


@dataclass(frozen=True)
class Parent:
    """The MLflow run of the sweep that a run belongs to."""

    uri: str
    identity: str


@contextlib.contextmanager
def open_run(
    job: Job, reporters: Sequence[Reporter] = (), quiet: bool = False, parent: Parent | None = None
) -> Iterator[Run]:
    """Take the run folder and start its mirrors; on leaving, record a true final status. A refusal changes nothing."""
    folder = storage_path(job.config.run.dir)
    with contextlib.ExitStack() as stack:
        try:
            refuse_foreign(folder)
            find_origin(job, {})
            owner = Owner(folder)
            stack.callback(owner.release)
            run = Run(job, owner)
        except OSError as error:
            raise CheckpointError(f"run.dir={folder} cannot be used: {error}") from None
        run.recorder.reporters += [] if quiet else [ConsoleReporter(job.steps, job.config.run.log_every)]
        run.mlflow = _mlflow(run, parent)
        earlier, run.pulse = _last_sign_of_life(run), _pulse(run)
        # They close in reverse, so MLflow gets the last pulse.
        run.recorder.reporters += filter(None, [*reporters, run.mlflow, _dllogger(run), run.pulse])
        run.recorder.event("open", f"raymega {__version__} opened the run.", step=run.step, **earlier)
        for note in job.data.notes:
            run.recorder.event("data", note)
        for warning in job.warnings:
            run.recorder.warn("settings", warning)
        status: Status = "failed"
        try:
            yield run
            status = "finished" if run.step >= job.steps else "stopped"
            run.recorder.event("end", f"{status.capitalize()} at step {run.step}.", step=run.step, status=status)
        except BaseException as error:
            if isinstance(error, LostFolder):
                _leave_mlflow_to_a_successor(run)
            status = "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            message = f"{status.capitalize()} at step {run.step}."
            run.recorder.event("end", message, step=run.step, status=status, error=str(error))
            raise
        finally:
            try:
                _write_report(run, status)
            finally:
                run.close(status)


def _leave_mlflow_to_a_successor(run: Run) -> None:
    with contextlib.suppress(CheckpointError, OSError):
        if run.mlflow is not None and (info := read_info(run.dir)) and info.identity == run.info.identity:
            run.mlflow.abandon()


def _write_report(run: Run, status: Status) -> None:
    """An evaluation has nothing to report, and a store that is down is not waited for."""

    def write() -> None:
        run.owner.claim.prove()
        history = History.of(run.dir, run.job.config, run.recorder.events(), run.recorder.history())
        run.handle(File(REPORT, render(history, account_for_time(history)).encode(), attach=True))

    if not run.job.steps:
        return
    if status != "finished" and run.recorder.size > _REPORT_BYTES:
        run.recorder.event("report", f"The record is long, so {REPORT} waits for the end; `raymega report` makes it.")
        return
    try:
        with_retries(write, run.dir, at_most=0)
    except LostFolder:
        pass
    except Exception as error:  # the run is saved, and must not fail for want of a page
        run.recorder.warn("report", f"{REPORT} was not written ({error!r}); `raymega report` makes it.")


def _last_sign_of_life(run: Run) -> dict[str, float]:
    """Return how far a driver that died had come. In object storage, its record lags behind its pulse."""
    with contextlib.suppress(CheckpointError, OSError):
        if (pulse := read_status(run.dir)) and pulse.ended is None:
            return {"last_step": pulse.step, "last_heard": pulse.time}
    return {}


def _pulse(run: Run) -> StatusReporter:
    def mirror(pulse: RunStatus) -> None:
        if run.mlflow is not None:
            run.mlflow.show_progress(headline(pulse))

    pulse = RunStatus(run.job.steps, run.job.config.cluster.hang_seconds)
    return StatusReporter(run.dir, pulse, run.recorder.recent(), mirror)


def _dllogger(run: Run) -> Reporter | None:
    if not (name := run.job.config.run.dllogger):
        return None
    return DlloggerReporter(
        file=run.owner.claim.guard(storage_path(name))
        if name.startswith(("/", "~")) or "://" in name
        else run.dir / name,
        params=run.recipe,
        epoch_size=run.job.data.train.size,
        history=run.recorder.history,
        step=run.step,
        warn=lambda message: run.recorder.warn("dllogger", message),
    )


def _mlflow(run: Run, parent: Parent | None) -> MlflowReporter | None:
    if run.tracking_uri is None:
        return None
    return MlflowReporter(
        uri=parent.uri if parent else run.tracking_uri,
        parent=parent.identity if parent else None,
        experiment=run.job.config.run.experiment,
        name=run.dir.name,
        identity=run.info.identity,
        params={key: value for key, value in run.recipe.items() if key not in run.job.data.fingerprint},
        tags={"raymega.version": __version__, "raymega.run_dir": str(run.dir)},
        history=run.recorder.history,
        warn=lambda message: run.recorder.warn("mlflow", message),
    )
