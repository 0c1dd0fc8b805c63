"""Making sure that a job's token ids mean what they meant to the weights."""

import re
from itertools import islice

from raymega.data.sample import Datasets
from raymega.data.tokenizer import Tokenizer, load_tokenizer
from raymega.errors import DataError
from raymega.weights.source import SourceModel

_PROBE_WORDS = 50


def learned_rows(source: SourceModel, data: Datasets) -> int:
    """Return how many of the source's embedding rows hold for this data, or refuse its tokenizer."""
    ours = data.tokenizer
    if ours is None:
        return source.num_rows
    if source.tokenizer is None:
        _check_alone(source, ours, data.fingerprint.get("tokenizer"))
        return source.num_rows
    theirs = load_tokenizer(source.tokenizer)
    _check_against(source, ours, theirs)
    # A token that was appended must not inherit a row of padding.
    return min(source.num_rows, theirs.vocab_size) if ours.vocab_size > theirs.vocab_size else source.num_rows


def _check_against(source: SourceModel, ours: Tokenizer, theirs: Tokenizer) -> None:
    problem = f"the data's tokenizer is not the one of {source.location}"
    remedy = f"leave data.tokenizer out, and prepare any shards with --tokenizer {source.tokenizer}"
    for index in range(min(ours.vocab_size, theirs.vocab_size)):
        if ours.token(index) != theirs.token(index):
            raise DataError(f"{problem}: id {index} is {ours.token(index)!r}, not {theirs.token(index)!r}; {remedy}")
    if ours.vocab_size < _num_ordinary(theirs):
        raise DataError(f"{problem}: it has {ours.vocab_size:,} tokens, not {theirs.vocab_size:,}; {remedy}")
    if _lowercases(ours) != _lowercases(theirs):
        raise DataError(f"{problem}: {_casing(ours)}, unlike the model's; correct data.lowercase, or {remedy}")


def _check_alone(source: SourceModel, ours: Tokenizer, fingerprint: str | None) -> None:
    """With no tokenizer beside the weights, only its size and its own consistency can give a wrong one away."""
    remedy = "set data.tokenizer to the vocabulary that it was trained with"
    if source.tokenizer_fingerprint is not None:
        if source.tokenizer_fingerprint not in (fingerprint, ours.fingerprint):
            raise DataError(f"the data's tokenizer is not the one of {source.location}; {remedy}")
        return
    if _num_ordinary(ours) > source.num_rows or ours.vocab_size + source.padding <= source.num_rows:
        raise DataError(
            f"{source.location} has {source.num_rows:,} embedding rows, and the data's tokenizer has "
            f"{ours.vocab_size:,} tokens, which padding does not explain; {remedy}"
        )
    cased = any(re.fullmatch("[A-Z][A-Za-z]*", ours.token(index)) for index in range(ours.vocab_size))
    if source.family == "encoder" and cased == _lowercases(ours):
        raise DataError(
            f"the vocabulary for {source.location} is {'cased' if cased else 'uncased'}, but {_casing(ours)}; "
            f"set data.lowercase={str(not cased).lower()}"
        )


def _num_ordinary(tokenizer: Tokenizer) -> int:
    """The size without special tokens at the end, such as sentinels."""
    size = tokenizer.vocab_size
    while size - 1 in tokenizer.special_ids:
        size -= 1
    return size


def _lowercases(tokenizer: Tokenizer) -> bool:
    tokens = (tokenizer.token(index) for index in range(tokenizer.vocab_size))
    text = " ".join(islice((token for token in tokens if re.fullmatch("[a-z]+", token)), _PROBE_WORDS)) or "a"
    lower, upper = tokenizer.encode_batch([text, text.upper()])
    return lower == upper


def _casing(tokenizer: Tokenizer) -> str:
    return "the tokenizer " + ("lowercases text" if _lowercases(tokenizer) else "keeps capitals")
