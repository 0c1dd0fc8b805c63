"""The tasks that a config can name. Their heads load lazily, so that the driver never imports torch."""

import json
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from raymega.config.architecture import Architecture
from raymega.config.decode import decode_fields, encode
from raymega.config.schema import BertTask, Config, CustomTask, DenoisingTask, SquadTask
from raymega.data.sample import Datasets
from raymega.errors import ConfigError
from raymega.tasks.bert import data as bert_data
from raymega.tasks.gpt import data as gpt_data
from raymega.tasks.squad import data as squad_data

if TYPE_CHECKING:
    from raymega.model.kernels.choice import Kernels
    from raymega.model.transformer import Head
    from raymega.parallel.mesh import Group


class Task(Protocol):
    """An objective. It is picklable and knows nothing of ranks."""

    def load(self, config: Config) -> Datasets:
        """Open and check the data. Runs once, before any worker starts."""

    def head(self, model: Architecture, tensor: "Group", kernels: "Kernels") -> "Head": ...


@dataclass(frozen=True)
class Bert:
    pairs: bool

    def load(self, config: Config) -> Datasets:
        return bert_data.load(config)

    def head(self, model: Architecture, tensor: "Group", kernels: "Kernels") -> "Head":
        from raymega.tasks.bert.head import BertHead

        return BertHead(model, tensor, kernels, self.pairs)


class Gpt:
    def load(self, config: Config) -> Datasets:
        return gpt_data.load(config)

    def head(self, model: Architecture, tensor: "Group", kernels: "Kernels") -> "Head":
        from raymega.tasks.gpt.head import GptHead

        return GptHead(model, tensor, kernels)


class Denoising:
    def load(self, config: Config) -> Datasets:
        from raymega.tasks.denoising.data import load

        return load(config)

    def head(self, model: Architecture, tensor: "Group", kernels: "Kernels") -> "Head":
        from raymega.tasks.denoising.head import DenoisingHead

        return DenoisingHead(model, tensor, kernels)


class Squad:
    def load(self, config: Config) -> Datasets:
        return squad_data.load(config)

    def head(self, model: Architecture, tensor: "Group", kernels: "Kernels") -> "Head":
        from raymega.tasks.squad.head import SquadHead

        return SquadHead(model, tensor, kernels)


def bind_task(config: Config, task: Task | None) -> tuple[Config, Task]:
    """Return the task to run. The fields of a custom one take `task.options`, and all of them join the recipe."""
    if task is None or not isinstance(config.task, CustomTask):
        return config, task or task_of(config)
    if not is_dataclass(task) or isinstance(task, type):
        raise ConfigError("give an instance of a dataclass as the task, so that its settings are stored with the run")
    own = _options(task)
    given = {key: value for key, value in config.task.options.items() if key not in own or own[key] != value}
    task = replace(task, **decode_fields(type(task), given, "task.options"))
    return replace(config, task=replace(config.task, options=_options(task))), task


def _options(task: Any) -> dict[str, Any]:
    options = {field.name: encode(getattr(task, field.name)) for field in fields(task) if field.init}
    for name, value in options.items():
        if json.loads(json.dumps(value, default=repr, skipkeys=True)) != value:
            raise ConfigError(
                f"{type(task).__name__}.{name} cannot be stored in a config; use text, numbers, booleans, None, "
                "and lists, tuples or mappings by name of those"
            )
    return options


def task_of(config: Config) -> Task:
    if isinstance(config.task, CustomTask):
        raise ConfigError(
            "task.kind=custom is defined by a Python file of yours, which this command does not load; "
            "run that file, or pass task= to raymega.train, sweep, evaluate or inspect"
        )
    if isinstance(config.task, SquadTask):
        return Squad()
    if isinstance(config.task, DenoisingTask):
        return Denoising()
    return Bert(config.task.sentence_task != "none") if isinstance(config.task, BertTask) else Gpt()
