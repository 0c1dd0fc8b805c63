"""The benchmark's fixed workloads, as raymega tasks: random tokens, with the lengths that the peer trains on."""

from dataclasses import dataclass

import numpy as np

from raymega.config.load import load_config
from raymega.data.sample import Datasets, Sample
from raymega.tasks.task import task_of

BERT_LENGTHS = (128, 128, 97, 128, 64, 128, 113, 81, 128, 43, 128, 105, 72, 128, 90, 77)
# 512 tokens after UL2's denoisers: the encoder's length, the decoder's, and which denoiser.
UL2_SHAPES = ((462, 104, 0), (385, 129, 1), (342, 342, 2), (438, 80, 2))
SMALL = {"num_layers": 4, "hidden_size": 512, "num_heads": 8, "ffn_size": 2048}
WORKLOADS = {
    "bert": {
        "task": {"kind": "bert"},
        "model": {**SMALL, "style": "bert", "vocab_size": 30522, "max_positions": 512},
        "data": {"seq_len": 128},
        "train": {"global_batch": 16},
    },
    "t5": {
        "task": {"kind": "ul2"},
        "model": {**SMALL, "style": "t5", "num_layers": 3, "vocab_size": 32128},
        "data": {"seq_len": 512},
        "train": {"global_batch": 4},
    },
    "gpt": {
        "task": {"kind": "gpt"},
        "model": {**SMALL, "vocab_size": 50257},
        "data": {"seq_len": 512},
        "train": {"global_batch": 4},
    },
}
WORKLOADS["bert-base"] = WORKLOADS["bert"] | {
    "model": WORKLOADS["bert"]["model"] | {"num_layers": 12, "hidden_size": 768, "num_heads": 12, "ffn_size": 3072}
}


def workload(name, overrides):
    """Return the config and the task."""
    settings = {"data.paths": "random", "optim.lr": 1e-4, "optim.warmup_steps": 0, "run.checkpoint_every": 0}
    config = load_config(WORKLOADS[name], settings | overrides)
    return config, RandomTask(task_of(config))


@dataclass(frozen=True)
class RandomTask:
    real: object

    def load(self, config):
        data = RandomData(config.task.kind, config.model.vocab_size, config.data.seq_len)
        return Datasets(data, None, None, config.model.vocab_size, None, {})

    def head(self, *args):
        return self.real.head(*args)


@dataclass(frozen=True)
class RandomData:
    kind: str
    vocab_size: int
    seq_len: int
    size = 10**9

    def samples(self, indices):
        return [getattr(self, self.kind)(index, np.random.default_rng(index)) for index in indices]

    def gpt(self, index, rng):
        ids = rng.integers(1000, self.vocab_size, self.seq_len + 1)
        return Sample(ids[:-1], {"labels": ids[1:]}, {"lm": self.seq_len})

    def ul2(self, index, rng):
        source, target, denoiser = UL2_SHAPES[index % len(UL2_SHAPES)]
        ids, labels = rng.integers(1000, self.vocab_size, source), rng.integers(1000, self.vocab_size, target)
        counts = {"lm": target} | {f"lm/{name}": target * (n == denoiser) for n, name in enumerate("rsx")}
        fields = {"labels": labels, "denoiser": np.full(target, denoiser)}
        return Sample(ids, fields, counts, decoder_ids=np.r_[0, labels[:-1]])

    def bert(self, index, rng):
        length = BERT_LENGTHS[index % len(BERT_LENGTHS)]
        ids = rng.integers(1000, self.vocab_size, length)
        masked = np.sort(1 + rng.permutation(length - 1)[: round(0.15 * length)])
        fields = {"labels": np.r_[-1, ids[masked]], "sentence_label": rng.integers(2, size=1)}
        ids[masked] = 103
        types = (np.arange(length) >= length // 2).astype(np.int64)
        return Sample(ids, fields, {"lm": len(masked), "sentence": 1}, wanted=np.r_[0, masked], types=types)
