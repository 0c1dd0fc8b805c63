"""The tokenizer for a corpus: the one that the user named, or one trained on a sample of it."""

import heapq
from collections.abc import Sequence

from raymega.data.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from raymega.data.tokenizer.train import check_vocab_size
from raymega.keys import derive, fold
from raymega.prepare.inputs import RowStream
from raymega.prepare.options import PrepareOptions
from raymega.prepare.report import ProgressCallback
from raymega.prepare.rows import Document, InputFile

SAMPLE_CHARACTERS = 2**25
_CHUNK_CHARACTERS = 2**14
_CHUNK_OVERHEAD = 32  # charged for each chunk, so that very short documents cannot make the sample large in memory


def obtain_tokenizer(
    options: PrepareOptions, input_files: Sequence[InputFile], progress: ProgressCallback
) -> Tokenizer:
    if options.tokenizer is not None:
        return load_tokenizer(options.tokenizer, merges=options.merges, lowercase=options.lowercase)
    assert options.train_tokenizer is not None and options.vocab_size is not None
    check_vocab_size(options.train_tokenizer, options.vocab_size)
    texts = sample_text(RowStream(input_files), SAMPLE_CHARACTERS, progress)
    progress("Training the tokenizer", 0, None)
    return train_tokenizer(texts, options.train_tokenizer, options.vocab_size, lowercase=bool(options.lowercase))


def sample_text(rows: RowStream, budget: int, progress: ProgressCallback) -> list[str]:
    """Draw about `budget` characters evenly from the whole input, whose start may be unlike the rest."""
    key = derive("tokenizer sample")
    texts = (row.text for _, row in rows if isinstance(row, Document))
    chunks = (text[i : i + _CHUNK_CHARACTERS] for text in texts for i in range(0, len(text), _CHUNK_CHARACTERS))
    kept: list[tuple[int, int, str]] = []  # a heap of those with the highest random ranks
    size = 0
    for index, chunk in enumerate(chunks):
        heapq.heappush(kept, (fold(key, index), index, chunk))
        size += len(chunk) + _CHUNK_OVERHEAD
        while size > budget:
            size -= len(heapq.heappop(kept)[2]) + _CHUNK_OVERHEAD
        if index % 1024 == 0:
            progress("Sampling the text", rows.bytes_read, rows.total_bytes)
    return [chunk for _, _, chunk in sorted(kept, key=lambda entry: entry[1])]
