"""`raymega status`."""

from collections.abc import Iterator
from typing import Any

from raymega.cli.arguments import Json, RunOrConfig, show
from raymega.display import format_duration, format_table, format_value

_STORAGE_WAIT_SECONDS = 5.0  # someone is waiting for the answer


def status(run: RunOrConfig, as_json: Json = False) -> None:
    """Say how a run stands and, if nothing moves, why."""
    import raymega
    from raymega.storage.retry import with_retries

    found = with_retries(lambda: raymega.status(run), run, at_most=_STORAGE_WAIT_SECONDS)
    show(found, format_table(list(_status_rows(found))), as_json)


def _status_rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "run", found["run"]
    yield "state", f"{found['state']}, as of {format_duration(found['report_age_seconds'])} ago"
    if found["reason"]:
        for number, line in enumerate(found["reason"].splitlines()):
            yield ("why" if number == 0 else ""), line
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
