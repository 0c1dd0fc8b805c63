"""Sequence classification: an objective and a data source, both defined here and not in raymega.

python experiments/classification.py data.paths=train.csv data.eval_paths=dev.csv task.options.labels='[bad,good]'

The files have the columns `text` and `label`. It fine-tunes BERT-base; `model.init_from` names another encoder.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from raymega import load_config, run_experiment
from raymega.toolkit import (
    ConfigError,
    DataError,
    Datasets,
    Head,
    Linear,
    Sample,
    Scored,
    Scores,
    load_tokenizer,
    read_csv,
    shuffled,
)


@dataclass(frozen=True)
class Labelled:
    """A dataset. Because it has `score`, an evaluation goes through all of it."""

    rows: list[tuple[np.ndarray, int, str]]  # the ids, the label, and where the row is

    @property
    def size(self):
        return len(self.rows)

    def samples(self, indices):
        return [
            Sample(ids, {"label": np.array([label])}, {"class": 1}, wanted=np.array([0]), origins=[where])
            for ids, label, where in (self.rows[index % self.size] for index in indices)
        ]

    def score(self, predictions):
        right = [predicted == label for predicted, (_, label, _) in zip(predictions, self.rows, strict=True)]
        return Scored({"accuracy": 100 * float(np.mean(right))}, {})

    def digest(self):
        return hashlib.sha256(repr([(ids.tolist(), label) for ids, label, _ in self.rows]).encode()).hexdigest()


class Classifier(Head):
    def __init__(self, model, tensor, kernels, num_labels):
        super().__init__(model, tensor, kernels)
        self.pooler = Linear(model.hidden_size, model.hidden_size, tensor, std=model.init_std)  # BERT brings its own
        self.classes = Linear(model.hidden_size, num_labels, tensor, std=model.init_std)

    def forward(self, x, words, inputs, weights):
        logits = self.classes(torch.tanh(self.pooler(x[inputs.firsts])))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(logits, inputs.fields["label"], reduction="sum")
        predictions = [] if torch.is_grad_enabled() else logits.argmax(1).tolist()
        return Scores(weights["class"] * loss, {"class": loss.detach()}, predictions)


@dataclass(frozen=True)
class Classification:
    """Its fields are the keys of `task.options`."""

    labels: tuple[str, ...] = ("0", "1")

    def load(self, config):
        data = config.data
        if data.tokenizer is None or data.eval_paths is None:
            raise ConfigError("set data.eval_paths, and data.tokenizer unless model.init_from brings one")
        for key in ("format", "header_lines", "column", "separator", "weights", "split", "shuffle_block", "merges"):
            if getattr(data, key) != getattr(type(data), key):
                raise ConfigError(f"data.{key} has no effect on this task; remove it")
        tokenizer = load_tokenizer(data.tokenizer, lowercase=data.lowercase)
        if tokenizer.special("cls") is None or tokenizer.special("sep") is None:
            raise ConfigError(f"{data.tokenizer} has no cls and sep tokens; use a BERT tokenizer")
        train, valid = (self._read(paths, tokenizer, data) for paths in (data.paths, data.eval_paths))
        digests = {"data.paths": train.digest(), "data.eval_paths": valid.digest(), "tokenizer": tokenizer.fingerprint}
        vocab_size = config.model.vocab_size or tokenizer.vocab_size
        return Datasets(shuffled(train, config.train.seed), valid, None, vocab_size, tokenizer, digests)

    def head(self, model, tensor, kernels):
        return Classifier(model, tensor, kernels, len(self.labels))

    def _read(self, paths, tokenizer, data):
        table = [
            (f"{path}, line {line}", *cells)
            for path in paths
            for line, cells in read_csv(path, ["text", "label"], quoting=data.quoting is not False)
        ]
        if not table:
            raise DataError(f"there are no rows in {', '.join(paths)}")
        rows = []
        for (where, _, label), ids in zip(table, tokenizer.encode_batch([row[1] for row in table]), strict=True):
            if label.strip() not in self.labels:
                raise DataError(f"{where}: {label!r} is not in task.options.labels={list(self.labels)}; add it")
            ids = [tokenizer.special("cls"), *ids[: data.seq_len - 2], tokenizer.special("sep")]
            rows.append((np.array(ids, np.int32), self.labels.index(label.strip()), where))
        return Labelled(rows)


CONFIG = load_config(
    {
        "task": {"kind": "custom", "network": "encoder"},
        "model": {"init_from": "google-bert/bert-base-uncased"},
        "optim": {"lr": 3e-5, "warmup_fraction": 0.1},
        "train": {"epochs": 3, "global_batch": 32},
        "run": {"dir": "runs/classification", "best_metric": "accuracy"},
    }
)

if __name__ == "__main__":
    run_experiment(CONFIG, task=Classification())
