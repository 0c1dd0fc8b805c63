"""`raymega.report`: write a run's page, and attach it to its MLflow run."""

import os
from dataclasses import asdict
from typing import Any

from raymega.errors import UserError
from raymega.reporting.accounts import account_for_time
from raymega.reporting.history import History, find_run
from raymega.reporting.page import render
from raymega.run.folder import REPORT, read_info
from raymega.storage.paths import storage_path
from raymega.tracking.mlflow import attach_to_run, tracking_uri


def report(run: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Write the page to `out`, or else to report.html in the run folder. Return its path and its figures."""
    history = History.read(find_run(run))
    file = history.dir / REPORT if out is None else storage_path(out)
    if not file.name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out {out} must be a file whose name ends in .html")
    accounts = account_for_time(history)
    page = render(history, accounts).encode()
    try:
        file.write(page)
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error.strerror or error}); choose a place with --out") from None
    problem = _attach(history, page) if history.config.run.mlflow else None
    attached = history.config.run.mlflow and problem is None
    return {"version": 1, "path": str(file), "attached": attached, "mlflow_problem": problem, **asdict(accounts)}


def _attach(history: History, page: bytes) -> str | None:
    info = read_info(history.dir)
    assert info is not None
    is_trial = history.dir.parent.name == "trials"
    owner = history.dir.parent.parent if is_trial else history.dir  # a trial is in its sweep's store
    return attach_to_run(tracking_uri(str(owner)), history.config.run.experiment, info.identity, REPORT, page)
