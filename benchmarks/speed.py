"""raymega's whole step under Ray beside the transformers peer, interleaved, on the same work.

python benchmarks/speed.py --peer PATH/peer_step.py [--rounds 2] [bert gpt]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS, workload

import raymega
from raymega.orchestration.session import ray_session

# glibc then keeps freed memory. It speeds the peer up, and raymega's ranks set the same for themselves.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "68719476736"}
WARM_UP_STEPS = 2


def run_peer(script, name, tuned, args):
    command = [sys.executable, script, name, f"--threads={args.threads}", f"--steps={args.steps}", *["--tuned"] * tuned]
    output = subprocess.run(command, env=os.environ | (ALLOCATOR if tuned else {}), capture_output=True, check=True)
    result = json.loads(output.stdout.splitlines()[-1])
    tokens = result["useful_tokens_per_s"] * result["step_s_min"]
    return {"seconds": result["step_s_median"], "tokens": tokens, "mib": result["peak_rss_mib"]}


def run_raymega(name, args):
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"run.dir": f"{folder}/run", "train.steps": WARM_UP_STEPS + 2 * args.steps, "run.log_every": 1000}
        config, task = workload(name, overrides | {"cluster.workers": 1, "cluster.threads_per_worker": args.threads})
        raymega.train(config, task=task)
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    # From one step's end to the next, so that logging and everything else between steps counts.
    seconds = [b["time"] - a["time"] for a, b in zip(lines[WARM_UP_STEPS - 1 :], lines[WARM_UP_STEPS:], strict=False)]
    return {
        "seconds": statistics.median(seconds),
        "tokens": lines[-1]["tokens"],
        "mib": lines[-1]["peak_memory_bytes"] >> 20,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peer", default=Path(__file__).resolve().parents[2] / "shared/bin/peer_step.py")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if not Path(args.peer).exists():
        parser.error(f"{args.peer} is missing; give the peer's script with --peer")
    rows = []
    with ray_session(min_cpus=args.threads):
        for name in args.workloads:
            runs = {"stock": [], "tuned": [], "raymega": []}
            for _ in range(args.rounds):
                runs["stock"].append(run_peer(args.peer, name, False, args))
                runs["tuned"].append(run_peer(args.peer, name, True, args))
                runs["raymega"].append(run_raymega(name, args))
            best = {who: min(results, key=lambda result: result["seconds"]) for who, results in runs.items()}
            for who, result in best.items():
                assert abs(result["tokens"] / best["raymega"]["tokens"] - 1) < 0.01, "the work differs"
                speed, over = result["tokens"] / result["seconds"], best["tuned"]["seconds"] / result["seconds"]
                rows.append(
                    f"| {name} | {who} | {result['seconds']:.2f} | {speed:,.0f} | {over:.2f}x | {result['mib']:,} |"
                )
    print("\n| Workload | Trainer | Step, s | Tokens/s | Over tuned | Peak memory, MiB |\n|---|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
