"""`raymega status` and `raymega report`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from raymega.cli.arguments import Json
from raymega.cli.output import show
from raymega.display import format_duration, format_table, format_value

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, also in s3:// or gs://, or its CONFIG.yaml.")]
_STORAGE_WAIT_SECONDS = 5.0  # someone is waiting for the answer


def status(run: Run, as_json: Json = False) -> None:
    """Say how a run stands and, if nothing moves, why."""
    import raymega
    from raymega.storage.retry import with_retries

    found = with_retries(lambda: raymega.status(run), run, at_most=_STORAGE_WAIT_SECONDS)
    show(found, format_table(list(_status_rows(found))), as_json)


def report(
    run: Run,
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="In place of RUN/report.html.")] = None,
    as_json: Json = False,
) -> None:
    """Write a page of a run's curves, incidents and costs, and attach it to the MLflow run."""
    import raymega

    found = raymega.report(run, out)
    show(found, _report_lines(found), as_json)


def _status_rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "run", found["run"]
    yield "state", f"{found['state']}, as of {format_duration(found['report_age_seconds'])} ago"
    if found["reason"]:
        yield from (("why" * (number == 0), line) for number, line in enumerate(found["reason"].splitlines()))
    yield "step", f"{found['step']:,} of {found['steps']:,}"
    if found["tokens_per_second"] is not None:
        yield "loss", format_value(found["loss"])
        yield "speed", f"{found['tokens_per_second']:,.0f} tokens/s"
    if found["seconds_left"]:
        yield "time left", format_duration(found["seconds_left"]) + " of training"
    if scores := dict(found["evaluation"]):
        step = scores.pop("step")
        yield "evaluation", f"step {step:,}: " + ", ".join(f"{k} {format_value(v)}" for k, v in scores.items())
    yield "workers", str(found["workers"])
    saved = found["checkpoint"]
    yield "checkpoint", f"step {saved['step']:,}, {format_duration(saved['age_seconds'])} ago" if saved else "none yet"
    yield from (("warning", warning) for warning in found["warnings"])


def _report_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"Wrote {found['path']}" + (", and attached it to the MLflow run." if found["attached"] else "")
    if found["mlflow_problem"]:
        yield f"It is not attached: {found['mlflow_problem']}"
    if total := sum(found["worker_seconds"].values()):
        lost = sum(incident["lost_worker_seconds"] for incident in found["incidents"])
        yield (
            f"Of {total / 3600:.3g} worker-hours, {found['worker_seconds']['training'] / total:.0%} went to training "
            f"and {lost / total:.0%} to {len(found['incidents'])} incident(s)."
        )
    if found["spikes"]:
        yield f"The loss spiked at step {', '.join(map(str, found['spikes']))}."
    if found["interval"]:
        yield f"The failures so far suggest run.checkpoint_every={found['interval']['steps']}."
