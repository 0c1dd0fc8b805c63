"""BERT's samples: `[CLS] A [SEP] B [SEP]` from a chunk of one document, masked anew at every visit."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from raymega.config.architecture import fill_model
from raymega.config.schema import BertTask, Config
from raymega.data.assemble import SplitSource, assemble
from raymega.data.chunks import Chunk, Chunks
from raymega.data.corpus import open_corpus, read_ids, special_id
from raymega.data.files import formats
from raymega.data.framing import framing_pairs, pair_framing
from raymega.data.indexed import Excerpt, Shard
from raymega.data.sample import Datasets, Sample, Split
from raymega.data.stream import SampleRequest
from raymega.data.tokenizer import Role
from raymega.errors import ConfigError
from raymega.keys import Draws
from raymega.tasks.bert import premasked
from raymega.tasks.bert.masking import Masker

MIN_SEQ_LEN = 8  # below this, a chunk could be too short to cut in two
_MIN_TEXT_TOKENS = 2
_ROLES: tuple[Role, ...] = ("cls", "sep", "mask")
_TOKENIZER_REMEDY = "prepare the text with a BERT tokenizer, or with `--train-tokenizer wordpiece`"


def load(config: Config) -> Datasets:
    """Open and check the data of a BERT job."""
    task, seq_len = config.task, config.data.seq_len
    assert isinstance(task, BertTask)
    if seq_len < MIN_SEQ_LEN:
        raise ConfigError(f"data.seq_len={seq_len} leaves BERT too little room for text; use {MIN_SEQ_LEN} or more")
    if config.data.bos is not None:
        raise ConfigError("data.bos has no effect with task.kind=bert, whose samples start with CLS; remove it")
    kinds = set(formats(config.data).values())
    if "hdf5" in kinds:
        if len(kinds) > 1:
            raise ConfigError("HDF5 shards cannot be mixed with other data; give data.paths and eval_paths one format")
        return premasked.load(config)
    corpus = open_corpus(config, tokenizer_needed_by="task.kind=bert")
    tokenizer = corpus.tokenizer
    assert tokenizer is not None
    paired = task.sentence_task != "none"
    cls_id, sep_id, mask_id = (special_id(tokenizer, role, "task.kind=bert", _TOKENIZER_REMEDY) for role in _ROLES)
    framing = pair_framing(tokenizer, follow_tokenizer=config.data.token_rules != 1)
    target = seq_len - 2 - (len(framing.between) if paired else 0)
    # In transformers' RoBERTa a padding token has no position, and moves those of the tokens after it.
    pad_id = tokenizer.special("pad") if fill_model(config).position_offset else None
    starts_word = ~tokenizer.continues_word() if task.whole_word else np.ones(tokenizer.vocab_size, np.bool_)

    def make_source(shard: Shard, documents: range, split: Split) -> SplitSource:
        leader, trailer = len(corpus.frames[shard].opening), len(corpus.frames[shard].closing)
        chunks = Chunks(shard, documents, target, min_sentences=2 if paired else 1, leader=leader, trailer=trailer)
        if obstacle := _obstacle(chunks, task):
            return SplitSource(None, obstacle)
        mask_prob = task.mask_prob if split == "train" else task.eval_mask_prob or task.mask_prob
        max_predictions = task.max_predictions or max(1, int(mask_prob * target))
        masker = Masker(mask_prob, max_predictions, task.max_ngram, mask_id, tokenizer.vocab_size, pad_id)
        source = BertSource(chunks, task, masker, starts_word, cls_id, sep_id, framing.between)
        return SplitSource(source, _left_out(chunks) if paired and split == "train" else "")

    return assemble(config, replace(corpus, tokenizer=framing_pairs(tokenizer, framing)), make_source)


def _pair_remedy(shard: Shard) -> str:
    remedy = "set task.sentence_task=none"
    if shard.num_sequences == shard.num_documents:
        return (
            "split the text with `raymega prepare --sentences`, or with --sentence-per-line if each line is a "
            f"sentence, or {remedy}"
        )
    return remedy


def _obstacle(chunks: Chunks, task: BertTask) -> str:
    """Say why these chunks give no sample, if they do not."""
    num_documents = len(chunks.documents)
    if not chunks and task.sentence_task == "none":
        return f"the {num_documents:,} documents are all empty; add text"
    if not chunks:
        return (
            f"0 of the {num_documents:,} documents have the two sentences that "
            f"task.sentence_task={task.sentence_task} needs; {_pair_remedy(chunks.shard)}"
        )
    if task.sentence_task == "next" and chunks.num_usable_documents == 1:
        return (
            "task.sentence_task=next pairs text from two documents, and that split has one that is usable; "
            "give it more documents, or set task.sentence_task=order"
        )
    return ""


def _left_out(chunks: Chunks) -> str:
    """Say how much is usable, if not all is."""
    if chunks.num_usable_documents == len(chunks.documents):
        return ""
    return (
        f"{chunks.num_usable_documents:,} of {len(chunks.documents):,} documents are usable, with "
        f"{chunks.num_usable_tokens:,} of {chunks.num_tokens:,} tokens. The others have fewer than two sentences; "
        f"to use them, {_pair_remedy(chunks.shard)}"
    )


@dataclass(frozen=True)
class BertSource:
    """The chunks of one split of one shard."""

    chunks: Chunks
    task: BertTask
    masker: Masker
    starts_word: NDArray[np.bool_]  # [vocabulary]
    cls_id: int
    sep_id: int
    between: tuple[int, ...]  # what parts the two segments

    @property
    def size(self) -> int:
        return len(self.chunks)

    def sample(self, request: SampleRequest, draws: Draws) -> Sample:
        segments, label = self._segments(request.slot, draws.start(request.sample_key))
        origins = [Excerpt(self.chunks.shard, each.start, each.stop) for each in segments]
        first, *second = [read_ids(*excerpt, self.masker.vocab_size) for excerpt in origins]
        text = np.concatenate((first, *second))
        cut = len(first)
        shift = 1 + len(self.between) if second else 1  # of the second segment, from `text` to `ids`
        ids = np.empty(len(text) + shift + 1, np.int64)
        ids[0] = self.cls_id
        ids[1 : cut + 1] = first
        ids[-1] = self.sep_id
        types = np.zeros(len(ids), np.int64)
        starts_word = self.starts_word.take(text)
        starts_word[0] = True  # a segment may have been cut inside a word
        if second:
            ids[cut + 1 : cut + shift] = self.between
            ids[cut + shift : -1] = second[0]
            types[cut + shift :] = 1
            starts_word[cut] = True

        chosen = self.masker.choose(starts_word, self.masker.budget(len(ids)), draws)
        # From positions in the text to positions in `ids`: past [CLS], and in the second segment past a [SEP] too.
        wanted = np.array([0] + [index + 1 if index < cut else index + shift for index in chosen], np.int64)
        labels = ids.take(wanted)
        ids.put(wanted, [self.cls_id, *self.masker.hide(labels.tolist()[1:], draws)])
        labels[0] = -1

        sample = Sample(ids, {"labels": labels}, {"lm": len(chosen)}, wanted=wanted, types=types, origins=origins)
        if label is not None:
            sample.fields["sentence_label"] = np.array([label], np.int64)
            sample.counts["sentence"] = 1
        return sample

    def _segments(self, slot: int, draws: Draws) -> tuple[tuple[range, ...], int | None]:
        """Return the sample's text, and its sentence label if it has one."""
        shorten, length, cut, coin, other, trim_first, trim_second = draws.uniform(7)
        chunk = self.chunks[slot]
        limit = self.chunks.target
        if shorten < self.task.short_seq_prob:
            limit = _MIN_TEXT_TOKENS + int(length * (limit - _MIN_TEXT_TOKENS + 1))
        if self.task.sentence_task == "none":
            return (trim(range(chunk.start, chunk.stop), limit, trim_first),), None
        first, second = split_chunk(chunk, cut)
        label = int(coin < 0.5)
        if label and self.task.sentence_task == "order":
            first, second = second, first
        elif label:
            second = random_segment(self.chunks, chunk, len(second), other)
        return fit_pair(first, second, limit, (trim_first, trim_second)), label


def split_chunk(chunk: Chunk, chance: float) -> tuple[range, range]:
    """Cut a chunk at one of its sentence boundaries, or anywhere if it lies within one sentence."""
    cuts = chunk.breaks or range(chunk.start + 1, chunk.stop)
    cut = cuts[int(chance * len(cuts))]
    return range(chunk.start, cut), range(cut, chunk.stop)


def random_segment(chunks: Chunks, own: Chunk, length: int, chance: float) -> range:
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
    """Keep at most `limit` tokens. Both ends lose some: a ragged edge on one side only would reveal the order."""
    excess = len(segment) - limit
    if excess <= 0:
        return segment
    front = int(chance * (excess + 1))
    return segment[front : front + limit]
