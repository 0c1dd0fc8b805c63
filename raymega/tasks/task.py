"""The tasks that a config can name. Their heads load lazily, so that the driver never imports torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from raymega.config.architecture import Architecture
from raymega.config.schema import BertTask, Config, DenoisingTask, SquadTask
from raymega.data.sample import Datasets
from raymega.tasks.bert import data as bert_data
from raymega.tasks.gpt import data as gpt_data
from raymega.tasks.squad import data as squad_data

if TYPE_CHECKING:
    from raymega.model.inputs import Kernels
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


def task_of(config: Config) -> Task:
    if isinstance(config.task, SquadTask):
        return Squad()
    if isinstance(config.task, DenoisingTask):
        return Denoising()
    return Bert(config.task.sentence_task != "none") if isinstance(config.task, BertTask) else Gpt()
