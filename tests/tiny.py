"""A small corpus and small jobs."""

import json
import random
from pathlib import Path

from raymega.config.load import load_config
from raymega.job.job import plan_job
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare

VOCAB_SIZE = 211  # prime, so that no tensor size divides it


def write_corpus(folder, seed=0, num_documents=60):
    """Write the same made-up text as `sentences` and as `documents` shards, and return the folder."""
    rng = random.Random(seed)
    stems = [a + b for a in "bdklmnprst" for b in ("a", "el", "io", "um", "ar", "os")]
    words = [*stems, *(f"##{ending}" for ending in ("s", "ed", "ing")), "."]
    words += [f"unused{n}" for n in range(VOCAB_SIZE - len(words) - 5)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]) + "\n")

    def sentence():
        first = rng.randrange(len(stems))  # each word follows from the last, so there is something to learn
        picked = [
            stems[(first + 7 * n) % len(stems)] + rng.choice(["", "", "s", "ed"]) for n in range(rng.randint(2, 9))
        ]
        return " ".join(picked).capitalize() + "."

    lines = [" ".join(sentence() for _ in range(rng.randint(2, 8))) for _ in range(num_documents)]
    (folder / "text.txt").write_text("\n".join(lines))
    common = {"inputs": (str(folder / "text.txt"),)}
    prepare(
        PrepareOptions(out=str(folder / "sentences"), tokenizer=str(folder / "vocab.txt"), sentences=True, **common)
    )
    prepare(PrepareOptions(out=str(folder / "documents"), train_tokenizer="bpe", vocab_size=331, **common))
    return folder


def tiny_config(corpus, kind="bert", run_dir="unused", **overrides):
    """Keys are written with two underscores for the dot: `layout__tensor=2`."""
    return load_config(_tiny_data(corpus, kind, run_dir), dotted(overrides))


def _tiny_data(corpus, kind, run_dir):
    return {
        "task": {"kind": kind},
        "model": {"num_layers": 2, "hidden_size": 32, "num_heads": 4},
        "data": {"paths": str(corpus / ("documents" if kind == "gpt" else "sentences")), "seq_len": 24, "split": "8,2"},
        "optim": {"lr": 3e-3, "warmup_steps": 2},
        "train": {"steps": 20, "global_batch": 8, "precision": "fp64"},
        "run": {"dir": str(run_dir), "checkpoint_every": 0, "eval_every": 0, "eval_samples": 11, "mlflow": False},
    }


def preset_config(corpus, kind, run_dir="unused", **overrides):
    """Like `tiny_config`, but with the preset's optimizer."""
    data = {key: value for key, value in _tiny_data(corpus, kind, run_dir).items() if key != "optim"}
    return load_config(data | {"preset": "fast"}, dotted(overrides))


def dotted(overrides):
    return {key.replace("__", "."): value for key, value in overrides.items()}


def kind_of_style(style):
    return "bert" if "bert" in style else {"t5": "t5", "mt5": "t5", "ul2": "ul2"}.get(style, "gpt")


def tiny_job(corpus, kind="bert", run_dir="unused", task=None, **overrides):
    return plan_job(tiny_config(corpus, kind, run_dir, **overrides), task)


def lines(run_dir, name="metrics"):
    file = Path(run_dir, f"{name}.jsonl")
    whole = file.read_text().rpartition("\n")[0] if file.exists() else ""
    return [json.loads(line) for line in whole.splitlines()]


def column(run_dir, key="loss"):
    return [line[key] for line in lines(run_dir) if key in line]


def events(run_dir, kind):
    return [line for line in lines(run_dir, "events") if line["event"] == kind]
