"""A run as one HTML page that loads nothing and runs nothing. The template escapes every value."""

import shlex
from datetime import UTC, datetime
from importlib.resources import files

import numpy as np

from raymega import __version__
from raymega.checkpoint.store import Store
from raymega.config.load import dump_config
from raymega.display import format_duration, format_value
from raymega.reporting.accounts import Accounts
from raymega.reporting.charts import Chart, across, chart
from raymega.reporting.history import History
from raymega.run.folder import CONFIG
from raymega.tracking.reporter import scores

_MAX_EVENTS = 1000
_UNLISTED = ("checkpoint", "data", "open")


def render(history: History, accounts: Accounts) -> str:
    import jinja2

    steps = history.steps
    last_step = history.last_step
    saved = Store(history.dir).steps() if accounts.spikes else []
    total = sum(accounts.worker_seconds.values())
    decimals = _hour_decimals(total)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "across": lambda step: across(step, last_step),
        "clock": lambda time: f"{datetime.fromtimestamp(time, UTC):%d %b %H:%M:%S}",
        "count": lambda number: f"{number:,.0f}",
        "duration": format_duration,
        "hours": lambda seconds: f"{seconds / 3600:,.{decimals}f}",
        "value": format_value,
    }
    finite_losses = steps["loss"][np.isfinite(steps["loss"])]
    listed = [event for event in history.events if event["event"] not in _UNLISTED]
    page = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).render(
        version=__version__,
        history=history,
        accounts=accounts,
        total=total,
        ending=history.events[-1].get("status") if history.events else None,
        loss=float(finite_losses[-1]) if len(finite_losses) else None,
        tokens=steps["tokens"].sum(),
        scores=scores(history.evaluations[-1]) if history.evaluations else {},
        charts=_charts(history),
        spikes={step: _commands(history, step, saved) for step in accounts.spikes},
        events=listed[-_MAX_EVENTS:],
        num_events=len(listed),
        config=dump_config(history.config),
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold bytes that are no text


def _hour_decimals(seconds: float) -> int:
    if seconds < 3600:
        return 4
    return 2 if seconds < 100 * 3600 else 0


def _charts(history: History) -> list[Chart]:
    steps = history.steps
    last = history.last_step
    none = np.zeros(0)

    def evaluated(name: str) -> list[tuple[int, float]]:
        return [(record["step"], record[name]) for record in history.evaluations if record.get(name) is not None]

    others = [name for record in history.evaluations[-1:] for name in scores(record) if not name.endswith("_loss")]
    loss_title = "Loss; the dots are validation" if history.evaluations else "Loss"
    found = [
        chart(loss_title, last, steps["step"], steps["loss"], evaluated("valid_loss")),
        chart("Workers", last, steps["step"], steps["workers"], zero=True),
        chart("Tokens a second", last, steps["step"], steps["tokens"] / steps["seconds"], zero=True),
        chart("Gradient norm", last, steps["step"], steps["grad_norm"], zero=True),
        chart("Learning rate", last, steps["step"], steps["lr"], zero=True),
        *(chart(name, last, none, none, evaluated(name)) for name in others),
    ]
    return [each for each in found if each is not None]


def _commands(history: History, step: int, saved: list[int]) -> list[str]:
    """Return the commands that show a step's batch and, if a checkpoint from before it is kept, that leave it out."""
    store = Store(history.dir)
    config = history.config
    commands = [["raymega", "inspect", str(history.dir), "--step", str(step)]]
    if earlier := [each for each in saved if each < step]:
        branch = {
            "run.dir": history.dir.parent / f"{history.dir.name}-without-{step}",
            "run.branch_from": store.folder(earlier[-1]),
            "train.skip_steps": str([*config.train.skip_steps, step]).replace(" ", ""),
            "optim.lr": f"{max(config.optim.lr / 2, config.optim.min_lr):g}",
        }
        commands.append(["raymega", "train", str(history.dir / CONFIG), *(f"{k}={v}" for k, v in branch.items())])
    return list(map(shlex.join, commands))
