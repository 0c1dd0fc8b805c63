"""NeMo's UL2-base with 36 + 36 layers, 814M parameters, on a blend of six corpora, in fp16.

    python experiments/ul2.py data.paths=[wiki,edepos,oscar,kw3,issues,mc4] data.tokenizer=NAME_OR_FOLDER

The original's architecture file is not public. Its depth and width here are inferred from the run's name and size.
"""

import raymega
from raymega import run_experiment

CONFIG = raymega.load_config(
    {
        "task": {"kind": "ul2", "num_sentinels": 256, "whole_word": False},  # NeMo sees no words in a unigram model
        "model": {"num_layers": 36, "hidden_size": 768, "num_heads": 12, "ffn_size": 3072},
        "data": {"weights": [0.005, 0.035, 0.030, 0.105, 0.177, 0.648], "seq_len": 512, "split": "996,2,2"},
        "optim": {
            "lr": 1e-3,
            "min_lr": 5e-6,
            "schedule": "cosine",
            "warmup_steps": 1600,
            "decay_steps": 524_288 - 30_000,  # the last 30,000 steps are at the minimum
            "loss_scale": {"initial": 2**32},
        },
        "train": {"steps": 524_288, "global_batch": 2080, "precision": "fp16"},
        "layout": {"micro_batch": 10},
        "cluster": {"workers": 1},  # as in the original, whose comments speak of 96
        "run": {
            "dir": "runs/ul2",
            "checkpoint_every": 1000,
            "keep_last": 1,
            "keep_best": 10,
            "eval_every": 1000,
            "eval_samples": 30 * 2080,
            "log_every": 100,
        },
    }
)

if __name__ == "__main__":
    run_experiment(CONFIG)
