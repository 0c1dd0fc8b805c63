"""The values that a sweep may give each key."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from raymega.config.decode import hints, settings
from raymega.config.load import load_config
from raymega.config.schema import Config, SweepConfig
from raymega.errors import ConfigError
from raymega.keys import derive

DEFAULT_TRIALS = 8
MAX_TRIALS = 10_000
_FORMS = "{grid: [...]}, {choice: [...]}, {uniform: [low, high]} or {loguniform: [low, high]}"
_EDGE = 0.1  # the share of a range, at either end, that counts as its edge


@dataclass(frozen=True)
class Axis:
    key: str
    kind: str
    values: tuple[Any, ...]  # all of them, or the two ends
    whole: bool  # the key takes only whole numbers

    @property
    def listed(self) -> bool:
        return self.kind in ("grid", "choice")

    @property
    def numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    def at(self, share: float) -> Any:
        """Return the value that lies `share` of the way along, for `share` in [0, 1)."""
        if self.listed:
            return self.values[int(share * len(self.values))]
        low, high = self.values
        return self.tidy(low * (high / low) ** share if self.kind == "loguniform" else low + (high - low) * share)

    def tidy(self, value: float) -> float:
        """Round a drawn value to one that a person would write."""
        whole = self.whole or (self.key.endswith("_steps") and self.values[1] >= 10)
        return min(self.values[1], max(self.values[0], round(value) if whole else float(f"{value:.4g}")))

    def edge(self, value: Any) -> str | None:
        """Return "lower" or "upper" if `value` lies at that end, and the range could be widened there."""
        if not self.numeric or len(set(self.values)) < 2:
            return None
        if self.listed:
            low, high = min(self.values), max(self.values)
        else:
            low, high = self.at(_EDGE), self.at(1 - _EDGE)
        if value <= low and min(self.values) > 0:
            return "lower"
        return "upper" if value >= high else None


class SearchSpace:
    def __init__(self, config: Config) -> None:
        self.sweep = sweep = config.sweep
        if not sweep.space:
            raise ConfigError("sweep.space is empty; add, for one, optim.lr: {loguniform: [1e-4, 1e-2]}")
        self.axes = [_axis(config, key, form) for key, form in sweep.space.items()]
        self.grids = [axis for axis in self.axes if axis.kind == "grid"]
        self.drawn = [axis for axis in self.axes if axis.kind != "grid"]
        size = math.prod(len(axis.values) for axis in self.grids)
        if size > MAX_TRIALS:
            raise ConfigError(f"sweep.space has a grid of {size:,} points; the limit is {MAX_TRIALS:,}")
        self._points = list(itertools.product(*(axis.values for axis in self.grids)))
        if not self.drawn and sweep.search != "random":
            raise ConfigError("sweep.search has nothing to choose in a pure grid; remove it, or use `choice`")
        if not self.drawn and sweep.seed != SweepConfig.seed:
            raise ConfigError("sweep.seed has nothing to draw in a pure grid; remove it, or use `choice`")
        if not sweep.early_stopping and sweep.reduction != SweepConfig.reduction:
            raise ConfigError("sweep.reduction has no effect with sweep.early_stopping=false; remove it")
        if self.drawn:
            self.num_trials = sweep.trials or max(DEFAULT_TRIALS, size)
        else:
            self.num_trials = min(size, sweep.trials or size)

    def suggest(self, number: int, history: Sequence[tuple[Mapping[str, Any], float]]) -> dict[str, Any]:
        """Return a trial's values. Trials take the grid's points in turn. `history` has scores; lower is better."""
        values = dict(zip((axis.key for axis in self.grids), self._points[number % len(self._points)], strict=True))
        if self.sweep.search == "optuna":
            values |= _ask_optuna(self.drawn, history, derive(self.sweep.seed, number), self.num_trials)
        else:
            values |= {axis.key: axis.at(derive(self.sweep.seed, number, axis.key) / 2**64 % 1) for axis in self.drawn}
        return {axis.key: values[axis.key] for axis in self.axes}


def _axis(config: Config, key: str, form: Any) -> Axis:
    if key.startswith(("run.", "sweep.")):
        raise ConfigError(f"sweep.space: {key} cannot be swept, since the sweep sets that section for each trial")
    if key == "preset":
        raise ConfigError("sweep.space: preset cannot be swept; run one sweep with it and one without")
    kind, values = next(iter(form.items())) if isinstance(form, Mapping) and len(form) == 1 else (None, None)
    if kind not in ("grid", "choice", "uniform", "loguniform") or not isinstance(values, list | tuple) or not values:
        raise ConfigError(f"sweep.space: {key} must be {_FORMS}")
    hint = next((hints(owner)[field.name] for name, owner, field in settings() if name == key), None)
    if hint is None:
        try:
            load_config(config, {key: values[0]})
        except ConfigError as error:
            raise ConfigError(f"sweep.space: {error}") from None
    axis = Axis(key, kind, tuple(values), whole=float not in (hint, *get_args(hint)))
    if not axis.listed and not (len(values) == 2 and axis.numeric and values[0] < values[1]):
        raise ConfigError(f"sweep.space: {key} needs two numbers for {kind}, the lower first, not {list(values)}")
    if kind == "loguniform" and values[0] <= 0:
        raise ConfigError(f"sweep.space: {key} is loguniform, so it must start above 0")
    return axis


def _ask_optuna(
    axes: Sequence[Axis], history: Sequence[tuple[Mapping[str, Any], float]], seed: int, num_trials: int
) -> dict[str, Any]:
    """The study is rebuilt from the finished trials each time, so there is no state to save."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=min(10, max(3, num_trials // 3)))
    study = optuna.create_study(sampler=sampler)
    ranges: dict[str, BaseDistribution] = {}
    for axis in axes:
        if axis.listed:
            ranges[axis.key] = CategoricalDistribution(range(len(axis.values)))
        else:
            ranges[axis.key] = FloatDistribution(axis.values[0], axis.values[1], log=axis.kind == "loguniform")
    for values, score in history:
        params = {axis.key: axis.values.index(values[axis.key]) if axis.listed else values[axis.key] for axis in axes}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=score))
    asked = study.ask(ranges).params
    return {axis.key: axis.values[asked[axis.key]] if axis.listed else axis.tidy(asked[axis.key]) for axis in axes}
