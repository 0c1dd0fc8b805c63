"""From a checked corpus and a task's way of making samples to the three datasets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raymega.config.schema import Config, DataConfig
from raymega.data.blend import Blend, quotas
from raymega.data.corpus import Corpus
from raymega.data.indexed import Shard
from raymega.data.sample import Datasets, Split
from raymega.data.split import SPLITS, shares_of, split_documents
from raymega.data.stream import SampleSource, Stream
from raymega.errors import ConfigError, DataError
from raymega.keys import derive

_NAMES: dict[Split, str] = {"train": "training", "valid": "validation", "test": "test"}


@dataclass(frozen=True)
class SplitSource:
    """The sample source that a task makes of one split of one shard, with a remark for the user."""

    source: SampleSource | None  # None if it gives no sample
    remark: str = ""  # why it gives none, or what it leaves out; and the remedy


MakeSource = Callable[[Shard, range, Split], SplitSource]


def assemble(config: Config, corpus: Corpus, make_source: MakeSource) -> Datasets:
    """Split each shard, have the task turn each split's documents into samples, and blend them."""
    data = config.data
    check_weights(data)
    shares, unused = shares_of(data)
    notes = [*corpus.notes, *unused]
    sources: dict[Split, list[SampleSource | None]] = {split: [] for split in SPLITS}
    for number, shard in enumerate(corpus.shards):
        documents = split_documents(shares, shard.num_documents)
        used = data.weights is None or data.weights[number] > 0
        if used:
            notes.append(_split_note(shard, documents))
        else:
            notes.append(f"{shard.prefix} has weight 0 and is not used.")
        for split in SPLITS:
            sources[split].append(_source(shard, documents[split], split, make_source, notes) if used else None)
        shard.release()
    valid_weights = data.weights
    if corpus.eval_shards:
        sources["valid"] = []
        valid_weights = None
        for shard in corpus.eval_shards:
            notes.append(f"{shard.prefix}: {shard.num_documents:,} documents for validation.")
            sources["valid"].append(_source(shard, range(shard.num_documents), "valid", make_source, notes))
    valid = _held_out(config, "valid", sources["valid"], valid_weights)
    test = _held_out(config, "test", sources["test"], data.weights)
    if valid is None:
        remedy = "add text to" if data.eval_paths else "raise the second share of data.split, or set"
        notes.append(f"There is no validation data, so no validation loss; to get one, {remedy} data.eval_paths.")
    train = _training(config, sources["train"])
    shards = corpus.shards + corpus.eval_shards
    return Datasets(
        train, valid, test, corpus.vocab_size, corpus.tokenizer, corpus.fingerprint, tuple(notes), watched=shards
    )


def check_weights(data: DataConfig) -> None:
    if data.weights is None:
        return
    if len(data.weights) != len(data.paths):
        raise ConfigError(
            f"data.weights has {len(data.weights)} entries and data.paths has {len(data.paths)}; "
            "give one weight for each path, or none to blend by size"
        )
    if not all(0 <= weight < float("inf") for weight in data.weights) or not any(data.weights):
        raise ConfigError(f"data.weights={list(data.weights)} must be 0 or more, with at least one above 0")


def _source(
    shard: Shard, documents: range, split: Split, make_source: MakeSource, notes: list[str]
) -> SampleSource | None:
    """Make one source, adding the task's remark to `notes`. Only training cannot do without one."""
    if not documents:
        if split == "train":
            raise DataError(
                f"{shard.prefix} has {shard.num_documents:,} documents, and none falls to training; "
                "add documents, or raise the first share of data.split"
            )
        return None
    result = make_source(shard, documents, split)
    if result.source is None:
        message = f"{shard.prefix} gives no {_NAMES[split]} sample: {result.remark}"
        if split == "train":
            raise DataError(message)
        notes.append(f"{message}.")
    elif result.remark:
        notes.append(f"{shard.prefix}, {_NAMES[split]}: {result.remark}.")
    return result.source


def _training(config: Config, sources: Sequence[SampleSource | None]) -> Stream:
    sizes = _sizes(sources)
    key = derive(config.train.seed, "data", "train")
    return Stream(sources, Blend(config.data.weights or sizes), sum(sizes), key, config.data.shuffle_block)


def _held_out(
    config: Config, split: Split, sources: Sequence[SampleSource | None], weights: Sequence[float] | None
) -> Stream | None:
    """Return a stream whose first `size` samples all differ. Weights would break that, so they become quotas."""
    counts = _sizes(sources)
    if not any(counts):
        return None
    if weights is not None:
        usable_weights = [weight if count else 0 for weight, count in zip(weights, counts, strict=True)]
        counts = quotas(usable_weights, counts, config.run.eval_samples)
    return Stream(sources, Blend(counts), sum(counts), derive(config.train.seed, "data", split))


def _sizes(sources: Sequence[SampleSource | None]) -> list[int]:
    return [0 if source is None else source.size for source in sources]


def _split_note(shard: Shard, documents: dict[Split, range]) -> str:
    train, valid, test = (len(documents[split]) for split in SPLITS)
    return f"{shard.prefix}: {train:,} documents for training, {valid:,} for validation, {test:,} for test."
