"""Which text goes into a BERT sample: one segment, or a pair with its label. Segments are ranges of token offsets."""

from raymega.data.chunks import Chunk, Chunks


def halves(chunk: Chunk, chance: float) -> tuple[range, range]:
    """Cut a chunk at one of its sentence boundaries, or anywhere if it lies within one sentence."""
    cuts = chunk.breaks or range(chunk.start + 1, chunk.stop)
    cut = cuts[int(chance * len(cuts))]
    return range(chunk.start, cut), range(cut, chunk.stop)


def stranger(chunks: Chunks, own: Chunk, length: int, chance: float) -> range:
    """Return about `length` tokens from another document than that of `own`.

    Like a true second half, they run from the start of a sentence to the end of a chunk, so that their edges
    do not give the label away.
    """
    number = int(chance * (len(chunks) - len(own.siblings)))
    other = chunks[number if number < own.siblings.start else number + len(own.siblings)]
    starts = other.breaks or range(other.start + 1, other.stop)
    return range(min(starts, key=lambda start: abs(other.stop - start - length)), other.stop)


def fit_pair(first: range, second: range, limit: int, chances: tuple[float, float]) -> tuple[range, range]:
    """Take tokens from the longer segment (the second on a tie) until the two have at most `limit`."""
    keep_second = min(len(second), max(limit // 2, limit - len(first)))
    return trim(first, limit - keep_second, chances[0]), trim(second, keep_second, chances[1])


def trim(segment: range, limit: int, chance: float) -> range:
    """Keep at most `limit` tokens. Both ends lose some: a ragged edge on one side only would betray the order."""
    excess = len(segment) - limit
    if excess <= 0:
        return segment
    front = int(chance * (excess + 1))
    return segment[front : front + limit]
