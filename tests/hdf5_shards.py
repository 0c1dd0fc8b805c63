"""Writing NVIDIA's pre-masked HDF5 shards."""

from pathlib import Path

import h5py
import numpy as np

from raymega.config.schema import BertTask, Config, DataConfig
from raymega.tasks.bert.data import load


def write_rows(path, samples, seq_len, max_predictions):
    """Write BERT samples as one shard."""
    rows = len(samples)
    ids, mask, types = (np.zeros((rows, seq_len), dtype) for dtype in ("i4", "i1", "i1"))
    positions, labels = np.zeros((2, rows, max_predictions), "i4")
    for row, sample in enumerate(samples):
        length, count = len(sample.ids), sample.counts["lm"]
        ids[row, :length], mask[row, :length], types[row, :length] = sample.ids, 1, sample.types
        positions[row, :count], labels[row, :count] = sample.wanted[1:], sample.fields["labels"][1:]
    datasets = {
        "input_ids": ids,
        "input_mask": mask,
        "segment_ids": types,
        "masked_lm_positions": positions,
        "masked_lm_ids": labels,
        "next_sentence_labels": np.array([sample.fields["sentence_label"][0] for sample in samples], "i1"),
    }
    with h5py.File(path, "w") as file:
        for key, values in datasets.items():
            file.create_dataset(key, data=values, compression="gzip")


def write_hdf5_shards(prefix, folder, seq_len=24, max_predictions=5, training=(70, 50, 31), test=(20,)):
    """Mask the sentence shard at `prefix` into files of these numbers of rows; return the vocabulary size."""
    task = BertTask(sentence_task="next", max_predictions=max_predictions, max_ngram=1, whole_word=False)
    data = load(Config(task=task, data=DataConfig(paths=(str(prefix),), seq_len=seq_len, split="8,2")))
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, dataset, sizes in (("training", data.train, training), ("test", data.valid, test)):
        for number, size in enumerate(sizes):
            first = sum(sizes[:number])
            samples = dataset.samples(range(first, first + size))
            write_rows(Path(folder, f"corpus_{name}_{number}.hdf5"), samples, seq_len, max_predictions)
    return data.vocab_size
