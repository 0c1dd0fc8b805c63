"""Dry-run GPT-3 175B at TP 8 x PP 16 on 1,024 ranks, and say what that cost.

python benchmarks/dry_run.py
"""

import resource
import time

import raymega
from raymega.planner.dry_run import dry_run
from raymega.planner.sketch import sketch

CONFIG = raymega.load_config(
    {
        "task": {"kind": "gpt"},
        "model": {"num_layers": 96, "hidden_size": 12288, "num_heads": 96},
        "data": {"seq_len": 2048},
        "train": {"global_batch": 1536, "precision": "bf16"},
        "layout": {"tensor": 8, "pipeline": 16, "sequence_parallel": True, "micro_batch": 1},
    }
)

if __name__ == "__main__":
    job = sketch(CONFIG).job
    print(dry_run(job, 1024))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time():.0f} CPU-seconds, {resident:.1f} GiB resident")
