"""Writer for Megatron's `.bin`/`.idx` pairs. For the same ids it gives the same bytes as Megatron."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from raymega.data.indexed import DTYPES, HEADER, MAGIC
from raymega.data.staging import staged
from raymega.errors import DataError

DocumentIds = Sequence[Sequence[int] | NDArray[np.integer]]


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """Return the type in which ids are stored. The threshold is Megatron's."""
    return np.dtype(DTYPES[_dtype_code(vocab_size)])


def _dtype_code(vocab_size: int) -> int:
    return 8 if vocab_size < 65_500 else 4


class ShardWriter:
    """Streams documents to `prefix` in constant memory. The index is written when the `with` block succeeds."""

    def __init__(self, prefix: str, vocab_size: int) -> None:
        self._prefix = prefix
        self._vocab_size = vocab_size
        self._dtype = token_dtype(vocab_size)
        self.num_tokens = self.num_sequences = self.num_documents = 0

    def __enter__(self) -> Self:
        folder = os.path.dirname(self._prefix) or "."
        with ExitStack() as files:
            self._bin = files.enter_context(open(f"{self._prefix}.bin", "wb"))
            # The index's three tables grow side by side but are stored one after another.
            self._tables = [files.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]
            self._files = files.pop_all()
        self._tables[2].write(bytes(8))  # the document index starts at 0
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._files:
            if error_type is None:
                self._finish()

    def add_document(self, sequences: DocumentIds) -> None:
        arrays = [np.asarray(sequence, np.int64) for sequence in sequences]
        tokens = np.concatenate(arrays) if arrays else np.empty(0, np.int64)
        self.add(tokens, np.array([len(array) for array in arrays], np.int64), np.array([len(arrays)]))

    def add(self, tokens: NDArray[np.integer], sizes: NDArray[np.integer], counts: NDArray[np.integer]) -> None:
        """Append whole documents: their ids end to end, each sequence's length, each document's sequence count."""
        if len(tokens) and (tokens.min() < 0 or tokens.max() >= self._vocab_size):
            wrong = tokens.min() if tokens.min() < 0 else tokens.max()
            raise DataError(f"token id {wrong} is outside the vocabulary of {self._vocab_size} entries")
        starts = (self.num_tokens + np.cumsum(sizes, dtype=np.int64) - sizes) * self._dtype.itemsize
        bounds = self.num_sequences + np.cumsum(counts, dtype=np.int64)
        self._bin.write(np.ascontiguousarray(tokens, self._dtype).data)
        for table, values, dtype in zip(self._tables, (sizes, starts, bounds), ("<i4", "<i8", "<i8"), strict=True):
            table.write(np.ascontiguousarray(values, dtype).data)
        self.num_tokens += len(tokens)
        self.num_sequences += len(sizes)
        self.num_documents += len(counts)

    def _finish(self) -> None:
        with open(f"{self._prefix}.idx", "wb") as index:
            code = _dtype_code(self._vocab_size)
            index.write(HEADER.pack(MAGIC, 1, code, self.num_sequences, self.num_documents + 1))
            for table in self._tables:
                table.seek(0)
                shutil.copyfileobj(table, index)
            for file in (self._bin, index):
                file.flush()
                os.fsync(file.fileno())


def write_shard(prefix: str | os.PathLike[str], documents: Iterable[DocumentIds], vocab_size: int) -> None:
    """Write `documents`, each a list of id sequences. An older shard stays in place until the new one is whole."""
    with staged(os.fspath(prefix)) as scratch, ShardWriter(scratch, vocab_size) as writer:
        for document in documents:
            writer.add_document(document)
