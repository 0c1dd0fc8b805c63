"""The counterpart of bert_large.py with `preset: fast`: the same size, data and batch, on every GPU of the cluster.

    ray job submit -- python experiments/bert_large_fast.py data.paths=/data/wiki_text_sentence run.dir=/shared/fast

It trains for a quarter of the steps. That length and the preset's rates are carried over from small models, and this
job has not been run at its size. Sweep optim.lr on a narrow model first, as docs/fast.md shows.
"""

from raymega import load_config, run_experiment

CONFIG = load_config(
    {
        "preset": "fast",
        "task": {"kind": "bert"},
        "model": {"num_layers": 24, "hidden_size": 1024, "num_heads": 16},
        "data": {"seq_len": 512},
        "train": {"steps": 250_000, "global_batch": 256, "precision": "bf16"},
        "run": {
            "dir": "runs/bert-large-fast",
            "checkpoint_every": 5000,
            "eval_every": 1000,
            "eval_samples": 2560,
            "log_every": 100,
        },
    }
)

if __name__ == "__main__":
    run_experiment(CONFIG)
