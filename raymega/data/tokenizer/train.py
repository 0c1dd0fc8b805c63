"""Training a tokenizer, so that the same text always gives the same vocabulary."""

import io
import string
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from raymega.data.tokenizer.backends import FastTokenizer, byte_level_bpe, wordpiece
from raymega.data.tokenizer.base import SPACE_MARK, Tokenizer
from raymega.errors import DataError

TokenizerKind = Literal["wordpiece", "bpe", "unigram"]

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<|endoftext|>")
MIN_VOCAB_SIZE = {"wordpiece": 200, "bpe": 256 + len(SPECIAL_TOKENS), "unigram": 200}
MAX_VOCAB_SIZE = 2**20

_ASCII = string.ascii_letters + string.digits + string.punctuation
_UNIGRAM_THREADS = 4  # fixed, because the order of SentencePiece's sums follows it


def check_vocab_size(kind: TokenizerKind, vocab_size: int) -> None:
    if not MIN_VOCAB_SIZE[kind] <= vocab_size <= MAX_VOCAB_SIZE:
        raise DataError(
            f"a {kind} vocabulary needs {MIN_VOCAB_SIZE[kind]} to {MAX_VOCAB_SIZE:,} entries, not {vocab_size:,}; "
            "32000 is a common size"
        )


def train_tokenizer(
    texts: Sequence[str], kind: TokenizerKind, vocab_size: int, *, lowercase: bool = False
) -> Tokenizer:
    """Learn at most `vocab_size` entries from `texts`. The result has the special tokens of both BERT and GPT."""
    check_vocab_size(kind, vocab_size)
    if not any(text.strip() for text in texts):
        raise DataError("there is no text to train a tokenizer on")
    train = {"wordpiece": _wordpiece, "bpe": _bpe, "unigram": _unigram}[kind]
    return FastTokenizer(train(texts, vocab_size, lowercase), {})


def _bpe(texts: Sequence[str], vocab_size: int, lowercase: bool) -> tokenizers.Tokenizer:
    backend = byte_level_bpe({}, [])
    if lowercase:
        backend.normalizer = normalizers.Lowercase()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _wordpiece(texts: Sequence[str], vocab_size: int, lowercase: bool) -> tokenizers.Tokenizer:
    learner = wordpiece({}, lowercase=lowercase, strip_accents=False)
    # The library numbers the `##` characters, and drops rare ones, in hash order, and then breaks ties between merges
    # by those numbers. Handing it the finished alphabet leaves nothing to chance.
    pieces = _wordpiece_alphabet(learner, texts, max(vocab_size // 2, MIN_VOCAB_SIZE["wordpiece"] - 20))
    characters = [piece for piece in pieces if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=[*SPECIAL_TOKENS, *pieces],
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return wordpiece(learner.get_vocab(with_added_tokens=False), lowercase=lowercase, strip_accents=False)


def _wordpiece_alphabet(learner: tokenizers.Tokenizer, texts: Sequence[str], limit: int) -> list[str]:
    """Return ASCII and then the commonest characters, with a `##` form for those that can occur inside a word."""
    counts: Counter[str] = Counter()
    for raw, count in _count_characters(texts).items():
        for character in "".join(learner.normalizer.normalize_str(raw).split()):
            counts[character] += count
    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    pieces: list[str] = []
    for character in dict.fromkeys([*learner.normalizer.normalize_str(_ASCII), *ranked]):
        if len(pieces) + 2 > limit:
            break
        words = learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str("a" + character))
        pieces += [character, "##" + character] if len(words) == 1 else [character]
    return sorted(pieces, key=lambda piece: (len(piece), piece))


def _count_characters(texts: Sequence[str]) -> dict[str, int]:
    counts = np.zeros(0x110000, np.int64)
    for first in range(0, len(texts), 256):
        found = np.bincount(np.frombuffer("".join(texts[first : first + 256]).encode("utf-32-le"), "<u4"))
        counts[: len(found)] += found
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


def _unigram(texts: Sequence[str], vocab_size: int, lowercase: bool) -> tokenizers.Tokenizer:
    steps = [normalizers.NFKC(), normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip()]
    normalizer = normalizers.Sequence([*steps, normalizers.Lowercase()] if lowercase else steps)
    lines = [line for text in texts for line in _short_lines(normalizer.normalize_str(text))]
    learned = _learn_unigram(lines, vocab_size - len(SPECIAL_TOKENS))
    # Every ASCII character has an entry, and special tokens score far below their spelling, so text never yields one.
    floor = min(learned.values())
    required = {character: learned.get(character, floor) for character in SPACE_MARK + normalizer.normalize_str(_ASCII)}
    others = [(piece, score) for piece, score in learned.items() if piece not in required]
    others.sort(key=lambda entry: len(entry[0]) > 1)  # if some must go, keep the single characters
    entries = [*((token, -1000.0) for token in SPECIAL_TOKENS), *required.items(), *others][:vocab_size]
    backend = tokenizers.Tokenizer(models.Unigram(entries, SPECIAL_TOKENS.index("[UNK]"), False))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend


def _short_lines(text: str, width: int = 1000) -> Iterator[str]:
    """Cut at spaces where possible: SentencePiece skips long lines."""
    start = 0
    while start < len(text):
        space = text.rfind(" ", start + 1, start + width) if start + width < len(text) else -1
        end = space if space > 0 else start + width
        yield text[start:end]
        start = end


def _learn_unigram(lines: list[str], vocab_size: int) -> dict[str, float]:
    """Return pieces with their scores, best first. The `tokenizers` trainer gives other scores on every run."""
    import sentencepiece

    characters = _count_characters(lines)
    commonest = sorted(characters.values(), reverse=True)[: vocab_size // 2]
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size + 1,  # its own unknown token is dropped below
            hard_vocab_limit=False,
            character_coverage=max(0.98, sum(commonest) / sum(characters.values())),
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            shuffle_input_sentence=False,
            num_threads=_UNIGRAM_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"cannot learn a unigram vocabulary of this size from text with {len(characters):,} different characters "
            f"({textwrap.shorten(str(error).rpartition('] ')[2], 100)}); ask for more entries, or use bpe"
        ) from None
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    # Rounded so that scores survive JSON unchanged.
    return {learned.id_to_piece(i): round(learned.get_score(i), 5) for i in range(1, learned.get_piece_size())}
