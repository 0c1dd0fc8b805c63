"""What it costs to open a blend of many shards under a limit of 1,024 open files, and whether it then trains.

python benchmarks/blend.py gpt2-vocab.json [--shards 1000] [--tokens 1000000] [--unrecorded] [--train [STEPS]]

The shards hold random ids. To save disk space they are hard links to one, so its pages are in the system's cache.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from raymega.data.shard_writer import write_shard
from raymega.data.tokenizer import load_tokenizer, record_tokenizer

OPEN_FILES, DOCUMENT_TOKENS = 1024, 1000

# A process of its own, so that imports count and writing the shards does not.
OPEN = """
import pickle, resource, sys, time
from pathlib import Path
from raymega.config.load import load_config
from raymega.data.signature import check_unchanged
from raymega.job.job import plan_job

job = plan_job(load_config(sys.argv[1]))
opened = time.process_time()
peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
print(f"open: {opened:.2f} CPU-seconds with imports, peak {peak / 1e6:.0f} MB")
check_unchanged(job.data)
print(f"the check before a commit: {time.process_time() - opened:.3f} CPU-seconds")
sent, began = pickle.dumps(job.for_workers()), time.process_time()
pickle.loads(sent)
print(f"reopening from {len(sent) / 1e6:.2f} MB, as a reader does: {time.process_time() - began:.2f} CPU-seconds")
"""


def write_blend(folder, arguments):
    tokenizer, first = load_tokenizer(arguments.tokenizer), folder / "first"
    shape = arguments.tokens // DOCUMENT_TOKENS, 1, DOCUMENT_TOKENS
    write_shard(first, np.random.default_rng(0).integers(tokenizer.vocab_size, size=shape), tokenizer.vocab_size)
    record_tokenizer(str(first), tokenizer)
    prefixes = [str(folder / f"shard-{number:04}") for number in range(arguments.shards)]
    for prefix in prefixes:
        for suffix in (".bin", ".idx"):
            os.link(f"{first}{suffix}", prefix + suffix)
        if not arguments.unrecorded:
            shutil.copytree(f"{first}.tokenizer", f"{prefix}.tokenizer", copy_function=os.link)
    return {"paths": prefixes, "seq_len": 32} | ({"tokenizer": f"{first}.tokenizer"} if arguments.unrecorded else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1_000_000, help="in each shard")
    parser.add_argument("--unrecorded", action="store_true", help="leave out the records, as Megatron's tools do")
    parser.add_argument("--train", type=int, nargs="?", const=20, metavar="STEPS", help="also train a tiny GPT on Ray")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = {
            "task": {"kind": "gpt"},
            "model": {"num_layers": 1, "hidden_size": 16, "num_heads": 2},
            "data": write_blend(folder, arguments),
            "train": {"steps": arguments.train or 1, "global_batch": 8},
            "cluster": {"workers": 1, "threads_per_worker": 1},
            "run": {"dir": str(folder / "run")},
        }
        (file := folder / "job.yaml").write_text(json.dumps(config))
        subprocess.run([sys.executable, "-c", OPEN, str(file)], check=True)
        if arguments.train:
            subprocess.run([sys.executable, "-m", "raymega", "train", str(file)], check=True)
            records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
            streamed = [record["streamed"] for record in records if "streamed" in record]
            print(f"trained {len(streamed)} steps, {sum(streamed)} of them from Ray Data")


if __name__ == "__main__":
    main()
