"""What a sweep found: a ranked table, a plot, and warnings."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raymega.display import format_table, format_value, printable, spreadsheet_cell
from raymega.sweeps.space import Axis
from raymega.sweeps.trials import Trial

_MARKS = {"finished": ("o", "#1f6fb2"), "stopped": ("x", "#8a8a8a"), "diverged": ("^", "#c0392b")}


@dataclass(frozen=True)
class SweepResult:
    """What `raymega.sweep` returns."""

    dir: str
    best: Trial
    best_config: str  # the path of best.yaml
    trials: list[Trial]  # best first
    warnings: list[str]

    @property
    def saved_share(self) -> float:
        """Of the steps planned for trials that finished or were stopped early, the share that was not run."""
        trials = [trial for trial in self.trials if trial.status in ("finished", "stopped")]
        return 1 - sum(trial.steps for trial in trials) / sum(trial.planned_steps for trial in trials)


def rows(trials: Sequence[Trial], axes: Sequence[Axis], metric: str) -> list[list[Any]]:
    header = ["rank", "trial", *(axis.key for axis in axes), metric, "steps", "samples", "status", "note"]
    return [header] + [
        [rank, t.name, *(t.values[axis.key] for axis in axes), t.score, t.steps, t.samples, t.status, t.note]
        for rank, t in enumerate(trials, 1)
    ]


def as_csv(table: list[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_cell, row) for row in table)
    return text.getvalue().encode()


def as_text(table: list[list[Any]]) -> str:
    cells = [[show(_first_line(cell))[:100] for cell in row] for row in table]
    return "\n".join(format_table(cells))


def _first_line(cell: Any) -> Any:
    return cell.partition("\n")[0] if isinstance(cell, str) else cell


def show(value: Any) -> str:
    return "-" if value is None else printable(format_value(value))


def edge_warnings(best: Trial, axes: Sequence[Axis]) -> list[str]:
    return [
        f"The best {axis.key}, {show(best.values[axis.key])}, is at the {edge} edge of its range; try widening it."
        for axis in axes
        if (edge := axis.edge(best.values[axis.key]))
    ]


def plot(trials: Sequence[Trial], axes: Sequence[Axis], metric: str) -> bytes:
    """Return a PNG with the metric against each swept key. Diverged trials sit on the top edge."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    image = io.BytesIO()
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(1 + 3.6 * len(axes), 3.8), layout="constrained")
        panels = figure.subplots(1, len(axes), sharey=True, squeeze=False)[0]
        for panel, axis in zip(panels, axes, strict=True):
            _draw(panel, axis, trials)
        panels[0].set_ylabel(f"{printable(metric)} at the last evaluation")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _draw(panel: Any, axis: Axis, trials: Sequence[Trial]) -> None:
    def x(trial: Trial) -> Any:
        return trial.values[axis.key] if axis.numeric else show(trial.values[axis.key])

    for status, (marker, colour) in _MARKS.items():
        if chosen := [trial for trial in trials if trial.status == status]:
            top = {"transform": panel.get_xaxis_transform(), "clip_on": False} if status == "diverged" else {}
            ys = [1 if top else trial.score for trial in chosen]
            panel.plot([x(trial) for trial in chosen], ys, marker, color=colour, label=status, **top)
    panel.plot([x(trials[0])], [trials[0].score], "o", markersize=14, fillstyle="none", color="#d68910", label="best")
    if axis.numeric and min(axis.values) > 0 and max(axis.values) >= 10 * min(axis.values):
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
    panel.set_xlabel(printable(axis.key))
    panel.grid(alpha=0.3)
