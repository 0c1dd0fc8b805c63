"""Small training runs on one CPU thread, and the two searches that are made over them."""

import json
import math
import statistics

import torch

from raymega import Config, load_config
from raymega.config.recipe import recipe
from raymega.engine.process import tune_process
from raymega.job.job import plan_job
from raymega.verify.reference import train_alone

_WARM_STEPS = 2
_TIMED_STEPS = 10
_ROUNDS = 3
_MOST_RUNGS = 8  # 16 times the first length


def train(settings, stop_at_step=None):
    job = plan_job(load_config({}, settings | {"run.stop_at_step": stop_at_step}))
    torch.set_num_threads(1)
    tune_process(job, torch.device("cpu"))
    return train_alone(job)


class Trials:
    """A loss depends only on the recipe, so each is kept in a file, which several processes may share."""

    def __init__(self, file):
        self.file = file
        file.touch()

    def loss(self, settings):
        """Return the validation loss at the end of a run."""
        key = _what_differs(load_config({}, settings))
        for line in self.file.read_text().splitlines():
            trial = json.loads(line)
            if trial["recipe"] == key:
                return trial["loss"]
        loss = train(settings)[-1]["valid_loss"] or math.inf
        with self.file.open("a") as file:
            file.write(json.dumps({"recipe": key, "loss": loss}) + "\n")
        return loss

    def sweep_rate(self, settings, first):
        """Double and halve the rate until both neighbours of the best are worse. Return the loss at each rate.

        `settings` is a function of the rate.
        """
        losses = {}
        untried = [first]
        while untried:
            losses[untried[0]] = self.loss(settings(untried[0]))
            best = min(losses, key=losses.get)
            untried = [rate for rate in (best * 2, best / 2) if rate not in losses]
        return dict(sorted(losses.items()))

    def steps_to(self, settings, target, first):
        """Return the length of the run that ends at the target loss, each length having its own whole schedule.

        Lengths a factor of sqrt(2) apart are tried until two lie on either side, and the result is interpolated.
        It is infinite if no length reaches the target.
        """

        def loss_at(rung):
            return self.loss(settings | {"train.steps": round(first * 2 ** (rung / 2))})

        rung = 0
        while loss_at(rung) > target:
            rung += 1
            if rung > _MOST_RUNGS:
                return math.inf
        while loss_at(rung - 1) <= target:
            rung -= 1
        above, below = loss_at(rung - 1), loss_at(rung)
        return first * 2 ** ((rung - (target - below) / (above - below)) / 2)


def step_seconds(recipes):
    """Return the median time of a step for each. They take turns, so that a drift of the machine falls on all."""
    seconds = {name: [] for name in recipes}
    for _ in range(_ROUNDS):
        for name, settings in recipes.items():
            records = train(settings, stop_at_step=_WARM_STEPS + _TIMED_STEPS)
            seconds[name] += [record["seconds"] for record in records[_WARM_STEPS:]]
    return {name: statistics.median(values) for name, values in seconds.items()}


def _what_differs(config):
    defaults = recipe(Config(task=type(config.task)()), {})
    values = {key: value for key, value in recipe(config, {}).items() if value != defaults.get(key)}
    return values | {"task.kind": config.task.kind, "data.paths": list(config.data.paths)}
