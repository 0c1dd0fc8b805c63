"""The tokenizer for a corpus: the one that the user named, or one trained on a sample of it."""

import heapq
from collections.abc import Sequence

from raymega.data.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from raymega.data.tokenizer.train import check_vocab_size
from raymega.keys import derive, fold
from raymega.prepare.options import PrepareOptions
from raymega.prepare.report import Progress
from raymega.prepare.rows import Document, Source
from raymega.prepare.sources import RowStream

SAMPLE_CHARACTERS = 2**25
_PIECE_CHARACTERS = 2**14
_PIECE_OVERHEAD = 32  # charged for each piece, so that very short documents cannot make the sample large in memory


def obtain_tokenizer(options: PrepareOptions, sources: Sequence[Source], progress: Progress) -> Tokenizer:
    if options.tokenizer is not None:
        return load_tokenizer(options.tokenizer, merges=options.merges, lowercase=options.lowercase)
    assert options.train_tokenizer is not None and options.vocab_size is not None
    check_vocab_size(options.train_tokenizer, options.vocab_size)
    texts = sample_text(RowStream(sources), SAMPLE_CHARACTERS, progress)
    progress("Training the tokenizer", 0, None)
    return train_tokenizer(texts, options.train_tokenizer, options.vocab_size, lowercase=bool(options.lowercase))


def sample_text(rows: RowStream, budget: int, progress: Progress) -> list[str]:
    """Draw about `budget` characters evenly from the whole input, whose start may be unlike the rest."""
    key = derive("tokenizer sample")
    texts = (row.text for _, row in rows if isinstance(row, Document))
    pieces = (text[i : i + _PIECE_CHARACTERS] for text in texts for i in range(0, len(text), _PIECE_CHARACTERS))
    kept: list[tuple[int, int, str]] = []  # a heap of those with the highest random ranks
    size = 0
    for index, piece in enumerate(pieces):
        heapq.heappush(kept, (fold(key, index), index, piece))
        size += len(piece) + _PIECE_OVERHEAD
        while size > budget:
            size -= len(heapq.heappop(kept)[2]) + _PIECE_OVERHEAD
        if index % 1024 == 0:
            progress("Sampling the text", rows.bytes_read, rows.total_bytes)
    return [piece for _, _, piece in sorted(kept, key=lambda entry: entry[1])]
