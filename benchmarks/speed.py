"""raymega's whole step beside its peers, interleaved, on the same work.

    python benchmarks/speed.py --peer PATH/peer_step.py [--write] [bert bert-base gpt t5 gpt-dp2 gpt-tp2]

raymega runs under Ray, with data and logging; where Ray is not installed, under torchrun. DeepSpeed and megatron-core
are left out, with a message, unless they are installed. --write replaces the table in docs/speed.md.
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from itertools import pairwise
from pathlib import Path

import torch
from raymega.model.products import product
from workloads import WORKLOADS, workload

import raymega

HERE = Path(__file__).resolve().parent
# glibc then keeps freed memory. It speeds the peers up, and raymega's ranks set the same for themselves.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "68719476736"}
WARM_UP_STEPS = 2
# Each case's workload, its peers (the last is the one to beat), and raymega's settings.
# GPT on one rank and on two are neighbours, since the host drifts.
CASES = {name: (name, ["stock", "tuned"], {"cluster.workers": 1}) for name in sorted(WORKLOADS, key="gpt".__eq__)} | {
    "gpt-dp2": ("gpt", ["deepspeed", "ddp"], {"cluster.workers": 2, "train.global_batch": 8}),
    "gpt-tp2": ("gpt", ["megatron"], {"cluster.workers": 2, "layout.tensor": 2}),
}


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def run_peer(name, kind, args):
    launcher = [sys.executable] if kind in ("stock", "tuned") else torchrun(2)
    command = map(str, [*launcher, HERE / "peers.py", args.peer, name, kind, args.steps, args.threads, args.device])
    done = subprocess.run(
        command, env=os.environ | ({} if kind == "stock" else ALLOCATOR), capture_output=True, text=True
    )
    if found := re.search(r'^\{"seconds".*', done.stdout, re.MULTILINE):
        return json.loads(found[0])
    print(f"{kind} did not run: {re.findall(r'.*Error.*', done.stderr)[:1]}", flush=True)
    return None


def run_raymega(name, settings, args):
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"run.dir": f"{folder}/run", "train.steps": WARM_UP_STEPS + 2 * args.steps, "run.log_every": 1000}
        overrides |= settings | {"cluster.threads_per_worker": args.threads, "cluster.device": args.device}
        launcher = [sys.executable] if importlib.util.find_spec("ray") else torchrun(settings["cluster.workers"])
        subprocess.run(
            [*launcher, __file__, "--train", name, json.dumps(overrides)], check=True, stdout=subprocess.DEVNULL
        )
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    # From one step's end to the next, so that logging and everything else between steps counts.
    seconds = statistics.median(b["time"] - a["time"] for a, b in pairwise(lines[WARM_UP_STEPS - 1 :]))
    last = lines[-1]
    rate = 1000 * last["tflops"] * last["seconds"] / seconds
    return {"seconds": seconds, "tokens": last["tokens"], "mib": last["peak_memory_bytes"] >> 20, "gflops": rate}


def product_rates(args):
    """Return the GFLOP/s of the fastest matrix-product kernel at an MLP's shape, for each of many calls."""
    torch.set_num_threads(args.threads)
    x, weight = torch.randn(2048, 2048, device=args.device), torch.randn(512, 2048, device=args.device)
    calls = 1 if args.device == "cpu" else 100
    seconds = timeit.repeat(lambda: [product(x, weight) for _ in range(calls)][-1][0, 0].item(), number=1, repeat=15)
    return [calls * 2 * x.numel() * len(weight) / 1e9 / each for each in seconds]


def measure(case, args, rates):
    name, peers, settings = CASES[case]
    runs = {who: [] for who in (*peers, "raymega")}
    for _ in range(args.rounds):
        for who, results in runs.items():
            rates += product_rates(args)
            results.append(run_raymega(name, settings, args) if who == "raymega" else run_peer(name, who, args))
    best = {who: min(results, key=lambda run: run["seconds"]) for who, results in runs.items() if all(results)}
    for who, run in best.items():
        assert run["tokens"] == best["raymega"]["tokens"], "the work differs"
        over = f"{best[peers[-1]]['seconds'] / run['seconds']:.2f}x" if peers[-1] in best else "-"
        rate = best["raymega"]["gflops"] * best["raymega"]["seconds"] / run["seconds"]
        cells = [case, who, f"{run['seconds']:.2f}", f"{run['tokens'] / run['seconds']:,.0f}", over, f"{rate:.0f}"]
        yield f"| {' | '.join(cells)} | {run['mib']:,} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peer", default=HERE.parents[1] / "shared/bin/peer_step.py")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if not Path(args.peer).exists():
        parser.error(f"{args.peer} is missing; give the peer's script with --peer")
    rows = ["| Workload | Trainer | Step, s | Tokens/s | Over the peer | Useful GFLOP/s a rank | Peak memory, MiB |"]
    rows.append("|---" * 7 + "|")
    print("\n".join(rows))
    rates = []
    for case in args.cases:
        for row in measure(case, args, rates):
            print(row, flush=True)
            rows.append(row)
    print(limit := f"A bare matrix product ran at {statistics.median(rates):.0f} GFLOP/s (best {max(rates):.0f}).")
    if args.write:
        page = HERE.parent / "docs/speed.md"
        table = "\n".join([*rows, "", limit])
        page.write_text(re.sub(r"\| Workload \|.*\n(\|.*\n)+\nA bare.*", table, page.read_text(), count=1))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        config, task = workload(sys.argv[2], json.loads(sys.argv[3]))
        raymega.train(config, task=task)
    else:
        main()
