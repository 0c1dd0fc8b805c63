"""Published models give transformers' logits in float64: at tensor sizes 1 and 2, and after an export.

python -m benchmarks.real_weights

transformers' T5 computes its norms in float32 whatever the model's type, so the reference's are widened here.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from transformers.models.t5.modeling_t5 import T5LayerNorm

import raymega
from raymega.data.sample import Sample
from raymega.engine.engine import Engine
from raymega.job.job import plan_job
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare
from raymega.weights.export.logits import difference, own_logits, stock_logits
from raymega.weights.load.hub import fetch
from tests.ranks import mesh_for, on_ranks, train_on_ranks

TOLERANCE = 1e-6
MODELS = {
    "google-t5/t5-small": ("t5", "T5ForConditionalGeneration"),
    "openai-community/gpt2": ("gpt", "GPT2LMHeadModel"),
    "google-bert/bert-base-uncased": ("bert", "BertForPreTraining"),
}
PAIRS = [
    ("The river runs west through the city, past the old shipyards.", "It reaches the sea a few miles later."),
    ("Who wrote it?", "Nobody knows."),
]


def wide_norm(self, x):
    return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon)


def samples_for(folder, kind):
    tokenizer, samples = hf.AutoTokenizer.from_pretrained(folder), []
    for first, second in PAIRS:
        pair = tokenizer(first, second)
        types = np.array(pair["token_type_ids"]) if kind == "bert" else None
        decoder_ids = np.array([0, *tokenizer(second)["input_ids"]]) if kind == "t5" else None
        samples.append(Sample(np.array(pair["input_ids"]), {}, {}, types=types, decoder_ids=decoder_ids))
    return samples


def reference(folder, kind, class_name):
    """The folder's own tokenizer makes the ids, so an export's is checked too."""
    return stock_logits(getattr(hf, class_name).from_pretrained(folder).double(), samples_for(folder, kind))


def logits(job, samples):
    engine = Engine(job, mesh_for(job))
    engine.initialise()
    return own_logits(engine.model, engine.kernels, samples)


def measure(name, kind, class_name, scratch):
    folder = str(fetch(name))
    (scratch / "text.txt").write_text("\n".join(" ".join(pair * 4) for pair in PAIRS * 8))
    text = (str(scratch / "text.txt"),)
    prepare(PrepareOptions(inputs=text, out=str(scratch / "text"), tokenizer=folder, sentences=kind == "bert"))
    config = {
        "task": {"kind": kind},
        "model": {"init_from": name},
        "data": {"paths": [str(scratch / "text")], "seq_len": 32, "split": "100,0,0"},
        "optim": {"lr": 0},
        "train": {"steps": 1, "global_batch": 1},
        "run": {"dir": str(scratch / "run"), "mlflow": False},
    }
    expected, gaps = reference(folder, kind, class_name), {}
    for size in (1, 2):
        job = plan_job(raymega.load_config(config, {"layout.tensor": size, "train.precision": "fp64"}))
        ours = on_ranks(size, logits, job.for_workers(), samples_for(folder, kind))[0]
        gaps[f"tensor {size}"] = difference(ours, expected)
    train_on_ranks(2, raymega.load_config(config, ["layout.tensor=2"]))  # one step at a rate of zero
    exported = raymega.export(scratch / "run", scratch / "out")
    return gaps | {"exported": difference(reference(exported.folder, kind, class_name), expected)}


def main():
    T5LayerNorm.forward = wide_norm
    worst = []
    for name, (kind, class_name) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            gaps = measure(name, kind, class_name, Path(scratch))
        print(f"{name}:", ", ".join(f"{label} {gap:.1e}" for label, gap in gaps.items()), flush=True)
        worst += gaps.values()
    raise SystemExit(not all(gap <= TOLERANCE for gap in worst))


if __name__ == "__main__":
    main()
