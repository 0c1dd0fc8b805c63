"""All that a task of your own needs, under names that last. docs/own-task.md shows how."""

import os
from collections.abc import Iterator, Sequence

from raymega.config.architecture import Architecture
from raymega.data.files import DataFile
from raymega.data.records import strict_rows
from raymega.data.sample import Dataset, Datasets, Sample, Scorable, Scored
from raymega.data.stream import shuffled
from raymega.data.tables import CsvReader
from raymega.data.tokenizer import Tokenizer, load_tokenizer
from raymega.errors import ConfigError, DataError
from raymega.model.head import Head, Scores
from raymega.model.head import HeadLinear as Linear
from raymega.model.head import HeadNorm as Norm
from raymega.model.inputs import Inputs
from raymega.model.loss import token_losses
from raymega.tasks.task import Bert, Denoising, Gpt, Task
from raymega.weights.runs import find_checkpoint, open_checkpoint
from raymega.weights.source import Array

__all__ = [
    "Architecture",
    "Bert",
    "ConfigError",
    "DataError",
    "Dataset",
    "Datasets",
    "Denoising",
    "Gpt",
    "Head",
    "Inputs",
    "Linear",
    "Norm",
    "Sample",
    "Scorable",
    "Scored",
    "Scores",
    "Task",
    "Tokenizer",
    "load_tokenizer",
    "read_csv",
    "read_weights",
    "shuffled",
    "token_losses",
]


def read_csv(path: str, columns: Sequence[str], *, quoting: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells in the named columns, from a disk or object storage."""
    return strict_rows(DataFile.find(path), CsvReader(columns, "rename a column", quoting=quoting))


def read_weights(run: str | os.PathLike[str]) -> dict[str, Array]:
    """Return the whole tensors of a checkpoint, or of a run's newest, by name."""
    return {name: weight.read() for name, weight in open_checkpoint(find_checkpoint(run)).weights.items()}
