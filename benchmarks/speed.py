"""raymega's whole step beside its peers', on the same samples.

    python benchmarks/speed.py --no-stock bert t5 bert-base gpt     one rank, against tuned transformers
    python benchmarks/speed.py                                      also stock transformers, and two ranks

A case's trainers stay alive and take turns; each round gives one ratio. raymega runs under Ray, with data and logging;
where Ray is not installed, as under torchrun. DeepSpeed and megatron-core are left out unless they are installed.
"""

import argparse
import contextlib
import importlib.util
import re
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from children import REPOSITORY, exit_on_sigterm
from trainers import Trainer, speed_ratio, take_turns
from turns import Spec
from workloads import CPU_WORKLOADS, TINY

from raymega.model.kernels.products import has_half_hardware, product

# Each case's workload, its peers (the last is the one to beat), and its settings.
CASES = {name: (name, ["stock", "tuned"], {"cluster.workers": 1}) for name in CPU_WORKLOADS} | {
    "gpt-dp2": ("gpt", ["deepspeed", "ddp"], {"cluster.workers": 2, "train.global_batch": 8}),
    "gpt-tp2": ("gpt", ["megatron"], {"cluster.workers": 2, "layout.tensor": 2}),
}
OPTIONAL_PEERS = ("deepspeed", "megatron")
HEADER = (
    "| Workload | Trainer | Step, s | Tokens/s | Over the peer: median (range) | Useful GFLOP/s a rank "
    "| Peak memory, MiB |\n" + "|---" * 7 + "|"
)


def why_left_out(kind, args):
    if kind in OPTIONAL_PEERS and importlib.util.find_spec(kind) is None:
        return "it is not installed"
    if kind in OPTIONAL_PEERS and args.precision != "fp32":
        return "it is set up for fp32 only"
    return None


def measure(case, args):
    """Return the case's trainers, with their turns."""
    name, peers, overrides = CASES[case]
    overrides = overrides | (TINY if args.tiny else {})
    overrides |= {
        "cluster.threads_per_worker": args.threads,
        "cluster.device": args.device,
        "train.precision": args.precision,
    }
    use_ray = importlib.util.find_spec("ray") is not None
    trainers = []
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        for kind in (*peers, "raymega"):
            reason = why_left_out(kind, args)
            if reason is not None:
                print(f"{case}: {kind} is left out, as {reason}.", file=sys.stderr)
            elif kind != "stock" or args.stock:
                spec, log = Spec(kind, name, overrides), Path(logs, f"{kind}.log")
                trainers.append(stack.enter_context(Trainer(spec, log, args.rounds * args.steps, use_ray=use_ray)))
        take_turns(trainers, args.rounds, args.steps)
    return trainers


def table_row(case, trainer, peer):
    seconds = statistics.median(turn.seconds for turn in trainer.turns)
    last = trainer.turns[-1]
    if peer is None:
        over = "-"
    elif peer is trainer:
        over = "1.00x"
    else:
        over = "{:.2f}x ({:.2f} to {:.2f})".format(*speed_ratio(trainer.turns, peer.turns))
    gflops = last.flops / 1e9 / seconds / trainer.config.cluster.workers
    cells = [case, trainer.spec.kind, f"{seconds:.2f}", f"{last.tokens / seconds:,.0f}", over, f"{gflops:.0f}"]
    return f"| {' | '.join(cells)} | {last.peak_memory_bytes >> 20:,} |"


def product_rates(args):
    """Return the GFLOP/s of the fastest matrix-product kernel at an MLP's shape, for each of many calls."""
    torch.set_num_threads(args.threads)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    x, weight = (torch.randn(rows, 2048, device=args.device, dtype=dtype) for rows in (2048, 512))
    calls = 1 if args.device == "cpu" else 100
    seconds = timeit.repeat(lambda: [product(x, weight) for _ in range(calls)][-1][0, 0].item(), number=1, repeat=15)
    return [calls * 2 * x.numel() * len(weight) / 1e9 / each for each in seconds]


def write_table(table):
    page = REPOSITORY / "docs/speed.md"
    text, found = re.subn(r"\| Workload \|.*\n(\|.*\n)+\nA bare.*", table, page.read_text(), count=1)
    if not found:
        sys.exit(f"{page} has no table that starts with `| Workload |` and is followed by `A bare ...`")
    page.write_text(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--no-stock", dest="stock", action="store_false", help="leave out the untuned peer")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each trainer takes (5)")
    parser.add_argument("--steps", type=int, default=1, help="steps in a turn (1)")
    parser.add_argument("--threads", type=int, default=1, help="threads of each rank (1)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of both sides (fp32)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="scripts/gpu-check has a GPU's sizes")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny models; the figures mean nothing")
    parser.add_argument("--write", action="store_true", help="replace the table in docs/speed.md")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.peer is not None:
        print("--peer is ignored: the peer is benchmarks/transformers_peer.py.", file=sys.stderr)
    for case in args.cases:
        if case not in CASES:
            parser.error(f"there is no case {case}; choose from {', '.join(CASES)}")
    if min(args.rounds, args.steps, args.threads) < 1:
        parser.error("--rounds, --steps and --threads must be at least 1")
    if args.write and (args.tiny or args.rounds < 5):
        parser.error("--write needs the full size and at least 5 rounds")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if args.precision == "bf16" and args.device == "cpu" and not (args.tiny or has_half_hardware(torch.bfloat16)):
        parser.error("this CPU has no bf16 instructions, so the times would be an emulation's; add --tiny to rehearse")
    if importlib.util.find_spec("transformers") is None:
        parser.error("the peer needs transformers; run `pip install transformers`")
    return args


def main():
    args = parse_arguments()
    exit_on_sigterm()
    print(HEADER, flush=True)
    rows, rates, failed = [HEADER], [], False
    for case in args.cases or CASES:
        rates += product_rates(args)
        trainers = measure(case, args)
        sound = {trainer.spec.kind: trainer for trainer in trainers if trainer.error is None}
        _, peers, _ = CASES[case]
        for trainer in trainers:
            if trainer.error is None:
                rows.append(table_row(case, trainer, sound.get(peers[-1])))
                print(rows[-1], flush=True)
            else:
                failed = True
                print(f"{case}: {trainer.spec.kind} failed: {trainer.error}", file=sys.stderr)
    rates += product_rates(args)
    limit = f"A bare matrix product ran at {statistics.median(rates):.0f} GFLOP/s (best {max(rates):.0f})."
    print(f"\n{limit}")
    if failed:
        sys.exit("A trainer failed, so the table is incomplete.")
    if args.write:
        write_table("\n".join([*rows, "", limit]))


if __name__ == "__main__":
    main()
