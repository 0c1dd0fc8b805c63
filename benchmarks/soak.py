"""Many seeded faults, most in the middle of an update, a copy or a transfer; then the losses of an undisturbed run.

python benchmarks/soak.py [CASE ...] [--faults 20] [--seed 0]

Only the case `saves` may write a checkpoint before its end.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from raymega.config.load import load_config
from raymega.job.job import plan_job
from raymega.launch.ray.local_cluster import local_cluster
from raymega.verify.fault_injector import FaultInjector
from raymega.verify.miniature import compare_with_one_process, shrink
from tests.ranks import train_on_ranks
from tests.tiny import column, tiny_config, write_corpus
from tests.verify.soak import Ambushed, assert_little_repeated, assert_no_checkpoint_lost, soak

GUARD = {"train.guard.spike": "skip", "train.guard.spike_window": 5, "train.guard.spike_sigmas": 1.5}
FP16 = {"train.precision": "fp16", "optim.loss_scale.initial": 2**18, "optim.loss_scale.window": 4}
# The nodes, the workers on each, and the settings.
CASES = {
    "data": (3, 1, {"cluster.workers": [1, 3]}),
    "tensor": (2, 2, {"cluster.workers": [2, 4], "layout.tensor": 2, "layout.zero": 3}),
    "pipeline": (4, 1, {"cluster.workers": [2, 4], "layout.pipeline": 2, "optim.kind": "muon"}),
    "guards": (2, 1, {"cluster.workers": [1, 2], "train.guard.max_spikes": 30, "layout.zero": 0} | GUARD),
    "fp16": (2, 1, {"cluster.workers": 2, "cluster.balance": False} | FP16),  # one layout, so that the bits agree
    "saves": (3, 1, {"cluster.workers": [1, 3], "run.checkpoint_every": 10}),
}


def difference_in_fp16(job, scratch):
    keys = ("loss", "grad_norm", "loss_scale", "skipped")
    found = [column(job.config.run.dir, key) for key in keys]
    train_on_ranks(2, load_config(job.config, {"run.dir": f"{scratch}/undisturbed", "run.stop_at_step": len(found[0])}))
    return 0.0 if found == [column(f"{scratch}/undisturbed", key) for key in keys] else float("inf")


def run_case(case, faults, seed, scratch):
    num_nodes, node_size, settings = CASES[case]
    # So low a rate does not magnify rounding, even over thousands of steps.
    settings = {"cluster.grow_seconds": 0, "run.checkpoint_minutes": None, "optim.lr": 2e-5} | settings
    config = tiny_config(write_corpus(Path(scratch, "corpus")), "gpt")
    job = shrink(load_config(config, settings), f"{scratch}/run", 10**6, settings | {"cluster.max_restarts": faults})
    with local_cluster() as cluster:
        for _ in range(num_nodes):
            cluster.add_node(node_size)
        with FaultInjector(plan_job(job.config, Ambushed(scratch)), step_seconds=0) as run:
            run.wait_until(lambda: len(run.steps) > 3 and len(run.ranks) == num_nodes * node_size)
            tally = soak(run, cluster, seed, faults, node_size, weights=(36, 2, 1) if case == "saves" else (6, 2, 1))
            saves = len(run.seen("checkpoint"))
    print(f"{case}: {dict(sorted(tally.items()))}", flush=True)
    assert case == "saves" or not saves
    assert_no_checkpoint_lost(run)
    steps, seconds = assert_little_repeated(run)
    worst = difference_in_fp16(job, scratch) if case == "fp16" else compare_with_one_process(job).worst
    print(
        f"  {len(column(job.config.run.dir))} steps, {sum(column(job.config.run.dir, 'skipped'))} of them skipped; "
        f"{saves} checkpoints. Repeated {sum(start['lost_steps'] for start in run.seen('start'))} steps in all, and "
        f"at most {steps} ({seconds:.2f} s) at once. The curves differ by {worst:.1e}.",
        flush=True,
    )
    return worst <= 1e-9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all but the last")
    parser.add_argument("--faults", type=int, default=20, help="in each case")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    passed = True
    for number, case in enumerate(args.cases or list(CASES)[:-1]):
        with tempfile.TemporaryDirectory() as scratch:
            passed &= run_case(case, args.faults, args.seed + number, scratch)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
