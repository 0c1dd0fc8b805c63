"""The checks that a run has one corpus, from start to end and on every rank."""

from collections.abc import Sequence

from raymega.config.schema import DataConfig
from raymega.data.sample import Datasets
from raymega.errors import DataError


def check_unchanged(data: Datasets) -> None:
    """Raise `DataError`, naming the file, if one that samples are read from is not as the run found it.

    It reads only the files whose times have changed. `OSError` means that the file system gave no answer.
    """
    for file in data.watched:
        file.check_unchanged()


def check_alike(data: DataConfig, fingerprints: Sequence[dict[str, str]]) -> None:
    """Where every rank opens the data itself, refuse any that found something other than rank 0 did."""
    names = {f"data.paths[{number}]": path for number, path in enumerate(data.paths)}
    names |= {f"data.eval_paths[{number}]": path for number, path in enumerate(data.eval_paths or ())}
    for rank, found in enumerate(fingerprints):
        for key, expected in fingerprints[0].items():
            if found.get(key) != expected:
                raise DataError(
                    f"{names.get(key, key)} is not the same for rank {rank} as for rank 0; "
                    "give every node the same files, and run the same command"
                )
