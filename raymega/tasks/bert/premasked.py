"""BERT's datasets from NVIDIA's pre-masked HDF5 shards."""

import re
from collections.abc import Sequence
from dataclasses import replace

from raymega.config.schema import BertTask, Config, DataConfig
from raymega.data.agreement import agree_on_tokenizer
from raymega.data.assemble import check_weights
from raymega.data.blend import Blend
from raymega.data.corpus import preview, vocabulary_sizes
from raymega.data.held_out import check_eval_weights, corpus_names, held_out
from raymega.data.premasked import PremaskedFile, PremaskedSource
from raymega.data.sample import Datasets, Split
from raymega.data.stream import Stream
from raymega.errors import ConfigError, DataError
from raymega.keys import derive
from raymega.storage.paths import storage_path

Files = list[PremaskedFile]

_MASKING_KEYS = ("mask_prob", "eval_mask_prob", "max_ngram", "whole_word", "short_seq_prob")
_UNSHUFFLED = 2**63  # a shuffle block above any size: the stream visits the slots in order
_CHECKED_ROWS = 256
_TEST = re.compile(r"(?<![a-z])test(?![a-z])")


def load(config: Config) -> Datasets:
    task, data = config.task, config.data
    assert isinstance(task, BertTask)
    check_weights(data)
    check_eval_weights(config)
    tokenizer = agree_on_tokenizer(data, []).tokenizer
    num_ids, vocab_size = vocabulary_sizes(config.model.vocab_size, tokenizer, data.paths[0])
    training, tests = zip(*map(_open, data.paths), strict=True)
    evals = [test or train for train, test in map(_open, data.eval_paths or ())]
    every = _pooled([*training, *tests, *evals])
    _check_keys(task, data, every)
    for files in (*training, *tests, *evals):
        if files:
            files[0].read(0, _CHECKED_ROWS, num_ids)
    pairs = task.sentence_task != "none"
    for path, files, weight in zip(data.paths, training, data.weights or (), strict=False):
        if weight and not files:
            raise DataError(f"{path} has a weight in data.weights but no training rows; remove it, or make that 0")
    train = _training(config, training, num_ids, pairs)
    if train is None:
        raise DataError(f"{data.paths[0]} has no training rows; add shards with `training` in their names")
    valid = _held_out(config, "valid", evals or tests, num_ids, pairs)
    test = _held_out(config, "test", tests, num_ids, pairs) if evals else None
    fingerprint = _fingerprints("data.paths", [a + b for a, b in zip(training, tests, strict=True)])
    fingerprint |= _fingerprints("data.eval_paths", evals)
    if len(data.paths) > 1:  # the two orders have nothing in common, so one cannot carry on from the other
        fingerprint["data.hdf5_order"] = "paths pooled" if data.weights is None else "paths weighted"
    notes = [
        f"{len(_pooled(training)):,} HDF5 shards for training and {len(_pooled(evals or tests)):,} for validation; "
        f"{train.size:,} pre-masked samples in an epoch.",
        *_remarks(task, data, valid),
    ]
    if tokenizer is not None:
        fingerprint["tokenizer"] = tokenizer.fingerprint
        block = every[0].read(0, 1, tokenizer.vocab_size)
        notes.append(preview(block.file, block.ids[0, : block.lengths.item(0)], tokenizer))
    watched = tuple(each.file for each in every)
    return Datasets(train, valid, test, vocab_size, tokenizer, fingerprint, tuple(notes), watched=watched)


def _open(path: str) -> tuple[Files, Files]:
    """Return the training and the test shards of a folder or a file, without the empty ones."""
    where = storage_path(path)
    entry = where.stat()
    if entry is None or entry.size is not None:
        paths = {where.name: path}
    else:
        names = sorted(each.name for each in where.entries() if each.size is not None and not each.name.startswith("."))
        paths = {name: str(where / name) for name in names if "training" in name or _TEST.search(name)}
        if not paths:
            raise DataError(f"no file in {path} has `training` or `test` in its name; rename the shards, or list them")
    training: Files = []
    tests: Files = []
    for name, file in paths.items():
        opened = PremaskedFile.open(file)
        if not opened.num_rows:
            continue
        if "training" not in name and _TEST.search(name):
            tests.append(opened)
        else:
            training.append(opened)
    return training, tests


def _pooled(groups: Sequence[Files]) -> Files:
    return [file for files in groups for file in files]


def _sources(
    groups: Sequence[Files], weights: Sequence[float] | None, num_ids: int, pairs: bool
) -> list[PremaskedSource | None]:
    # Each source keeps its own blocks in memory, so without weights all the files are one source.
    if weights is None:
        used = [_pooled(groups)]
    else:
        used = [files if weight else [] for files, weight in zip(groups, weights, strict=True)]
    return [PremaskedSource(files, num_ids, pairs) if files else None for files in used]


def _training(config: Config, groups: Sequence[Files], num_ids: int, pairs: bool) -> Stream | None:
    sources = _sources(groups, config.data.weights, num_ids, pairs)
    sizes = [source.size if source else 0 for source in sources]
    if not any(sizes):
        return None
    key = derive(config.train.seed, "data", "train")
    return Stream(sources, Blend(config.data.weights or sizes), sum(sizes), key, _UNSHUFFLED)


def _held_out(config: Config, split: Split, groups: Sequence[Files], num_ids: int, pairs: bool) -> Stream | None:
    """The paths of a weighted blend are scored one by one. A run cannot change between that and pooling them."""
    data = config.data
    if split == "test":  # these are of data.paths, and run.eval_weights is of data.eval_paths
        config = replace(config, run=replace(config.run, eval_weights="size"))
    weights = None
    if isinstance(config.run.eval_weights, tuple):
        weights = config.run.eval_weights
    elif config.run.eval_weights != "size" and data.weights is not None and not data.eval_paths:
        weights = (1,) * len(groups)
    names = [""] if weights is None else corpus_names(data.eval_paths or data.paths)
    return held_out(config, split, _sources(groups, weights, num_ids, pairs), names, shuffle_block=_UNSHUFFLED)


def _check_keys(task: BertTask, data: DataConfig, files: Files) -> None:
    for key in _MASKING_KEYS:
        if getattr(task, key) != getattr(BertTask, key):
            raise ConfigError(f"task.{key} has no effect on HDF5 shards, which are already masked; remove it")
    if data.shuffle_block != DataConfig.shuffle_block:
        raise ConfigError("data.shuffle_block has no effect on HDF5 shards, which are always read in blocks; remove it")
    for each in files:
        if each.width > data.seq_len:
            raise ConfigError(f"{each.file.name} has rows of {each.width} tokens; set data.seq_len={each.width}")
        if task.max_predictions not in (None, each.max_predictions):
            raise ConfigError(
                f"task.max_predictions={task.max_predictions}, but {each.file.name} was masked with "
                f"{each.max_predictions}; remove it, or give the other shards"
            )


def _fingerprints(key: str, groups: Sequence[Files]) -> dict[str, str]:
    digests = [derive(*(file.digest for file in files)) for files in groups]
    return {f"{key}[{number}]": f"{digest:016x}" for number, digest in enumerate(digests)}


def _remarks(task: BertTask, data: DataConfig, valid: Stream | None) -> list[str]:
    notes = []
    if task.sentence_task == "order":
        notes.append("The sentence task is next-sentence prediction, as the shards' labels are.")
    if data.split != DataConfig.split:
        notes.append(f"data.split={data.split} is not used: HDF5 shards are held out by `test` in their names.")
    if valid is None:
        notes.append("There is no validation data; to get some, add `test` shards, or set data.eval_paths.")
    return notes
