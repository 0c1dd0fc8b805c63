"""The benchmarks' workloads, as raymega tasks on random tokens. raymega and its peers train on the same samples."""

from dataclasses import dataclass

import numpy as np

from raymega.config.load import load_config
from raymega.data.sample import Datasets, Sample
from raymega.tasks.task import task_of

# In samples of at most 128 tokens, of which a fifth is then padding. Other lengths are in proportion.
BERT_LENGTHS = (128, 128, 97, 128, 64, 128, 113, 81, 128, 43, 128, 105, 72, 128, 90, 77)
# 512 tokens after UL2's denoisers: the encoder's length, the decoder's, and which denoiser.
UL2_SHAPES = ((462, 104, 0), (385, 129, 1), (342, 342, 2), (438, 80, 2))


def _workload(kind, seq_len, batch, num_layers, hidden_size, num_heads, **model):
    return {
        "task": {"kind": kind},
        "model": {"num_layers": num_layers, "hidden_size": hidden_size, "num_heads": num_heads, **model},
        "data": {"seq_len": seq_len},
        "train": {"global_batch": batch},
    }


_BERT = {"style": "bert", "max_positions": 512}
# Every step has the same lengths, so that a few slow steps can be compared.
CPU_WORKLOADS = {
    "bert": _workload("bert", 128, 16, 4, 512, 8, vocab_size=30522, **_BERT),
    "t5": _workload("ul2", 512, 4, 3, 512, 8, vocab_size=32128, style="t5"),
    "bert-base": _workload("bert", 128, 16, 12, 768, 12, vocab_size=30522, **_BERT),
    "gpt": _workload("gpt", 512, 4, 4, 512, 8, vocab_size=50257),
}
# About 16,384 real tokens a step. Lengths are drawn at random, so compiled code meets new shapes as it does on text.
# Vocabularies are multiples of 64: transformers does not pad them, and an odd one would slow its output product.
GPU_WORKLOADS = {
    "bert-large-128": _workload("bert", 128, 160, 24, 1024, 16, vocab_size=30528, **_BERT),
    "bert-large-512": _workload("bert", 512, 40, 24, 1024, 16, vocab_size=30528, **_BERT),
    "gpt-1.3b": _workload("gpt", 2048, 8, 24, 2048, 16, vocab_size=50304),
    "ul2-base": _workload("ul2", 512, 28, 12, 768, 12, vocab_size=32128, style="ul2", ffn_size=2048),
}
WORKLOADS = CPU_WORKLOADS | GPU_WORKLOADS
# Overrides that shrink any workload, to rehearse a benchmark.
TINY = {
    "model.num_layers": 2,
    "model.hidden_size": 32,
    "model.num_heads": 2,
    "model.ffn_size": 64,
    "model.vocab_size": 1280,
    "data.seq_len": 64,
}


def workload(name, overrides):
    """Return the config and the task."""
    settings = {"data.paths": "random", "optim.lr": 1e-4, "optim.warmup_steps": 0, "run.checkpoint_every": 0}
    config = load_config(WORKLOADS[name], settings | overrides)
    return config, RandomTask(task_of(config), random_lengths=name in GPU_WORKLOADS)


@dataclass(frozen=True)
class RandomTask:
    real: object
    random_lengths: bool

    def load(self, config):
        data = RandomData(config.task.kind, config.model.vocab_size, config.data.seq_len, self.random_lengths)
        return Datasets(data, None, None, config.model.vocab_size, None, {})

    def head(self, *args):
        return self.real.head(*args)


@dataclass(frozen=True)
class RandomData:
    kind: str
    vocab_size: int
    seq_len: int
    random_lengths: bool
    size = 10**9

    def samples(self, indices):
        return [getattr(self, self.kind)(index, np.random.default_rng(index)) for index in indices]

    def gpt(self, index, rng):
        ids = rng.integers(1000, self.vocab_size, self.seq_len + 1)
        return Sample(ids[:-1], {"labels": ids[1:]}, {"lm": self.seq_len})

    def ul2(self, index, rng):
        source, target, denoiser = self._pick(UL2_SHAPES, index, rng)
        source, target = source * self.seq_len // 512, target * self.seq_len // 512
        ids, labels = rng.integers(1000, self.vocab_size, source), rng.integers(1000, self.vocab_size, target)
        counts = {"lm": target} | {f"lm/{name}": target if n == denoiser else 0 for n, name in enumerate("rsx")}
        fields = {"labels": labels, "denoiser": np.full(target, denoiser)}
        return Sample(ids, fields, counts, decoder_ids=np.r_[0, labels[:-1]])

    def bert(self, index, rng):
        length = self._pick(BERT_LENGTHS, index, rng) * self.seq_len // 128
        ids = rng.integers(1000, self.vocab_size, length)
        masked = np.sort(1 + rng.permutation(length - 1)[: round(0.15 * length)])
        fields = {"labels": np.r_[-1, ids[masked]], "sentence_label": rng.integers(2, size=1)}
        ids[masked] = 103
        types = (np.arange(length) >= length // 2).astype(np.int64)
        return Sample(ids, fields, {"lm": len(masked), "sentence": 1}, wanted=np.r_[0, masked], types=types)

    def _pick(self, shapes, index, rng):
        return shapes[rng.integers(len(shapes)) if self.random_lengths else index % len(shapes)]
