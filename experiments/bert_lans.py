"""Habana's BERT-1.5B with LANS: phase 1, at length 128, on NVIDIA's pre-masked HDF5 shards and 32 devices.

    python experiments/bert_lans.py data.paths=hdf5_seq_len_128/books_wiki_en_corpus

Phase 2 starts from those weights, with longer sequences and its own schedule:

    python experiments/bert_lans.py data.paths=hdf5_seq_len_512/books_wiki_en_corpus data.seq_len=512 \\
        task.max_predictions=80 model.init_from=runs/bert-lans run.dir=runs/bert-lans-2 train.steps=... optim.lr=...
"""

import raymega
from raymega import run_experiment

CONFIG = raymega.load_config(
    {
        "task": {"kind": "bert", "sentence_task": "next", "max_predictions": 20},
        "model": {
            "style": "habana-bert",
            "num_layers": 48,
            "hidden_size": 1600,
            "num_heads": 25,
            "ffn_size": 6400,
            "vocab_size": 30522,
            "max_positions": 512,
        },
        "data": {"seq_len": 128},
        "optim": {
            "kind": "lans",
            "lr": 1.5e-3,
            "eps": 1e-6,
            "schedule": "polynomial",
            "warmup_steps": 7750,
            "hold_steps": 38_750,
            "step_offset": 1,
        },
        "train": {"steps": 155_000, "global_batch": 12_288, "precision": "bf16", "seed": 12439},
        "layout": {"micro_batch": 32},
        "cluster": {"workers": 32},
        "run": {
            "dir": "runs/bert-lans",
            "checkpoint_every": 200,
            "keep_last": None,
            "eval_every": 0,
            "log_every": 10,
            "dllogger": "dllogger.json",
        },
    }
)

if __name__ == "__main__":
    run_experiment(CONFIG)
