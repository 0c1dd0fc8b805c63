"""`raymega report`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from raymega.cli.arguments import Json, RunOrConfig, show


def report(
    run: RunOrConfig,
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="In place of RUN/report.html.")] = None,
    as_json: Json = False,
) -> None:
    """Write a page of a run's curves, incidents and costs, and attach it to the MLflow run."""
    import raymega

    found = raymega.report(run, out)
    show(found, _report_lines(found), as_json)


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
