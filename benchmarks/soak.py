"""Many seeded faults at random moments, and then the same losses as one undisturbed process.

python benchmarks/soak.py [--faults 50] [--seed 0]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from raymega.launch.ray.local_cluster import local_cluster
from raymega.verify.fault_injector import FaultInjector
from raymega.verify.miniature import compare_with_one_process, shrink
from tests.tiny import tiny_config, write_corpus
from tests.verify.soak import assert_no_checkpoint_lost, soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        elastic = {"cluster.workers": [1, 3], "cluster.grow_seconds": 0, "run.checkpoint_every": 2}
        # At most one step in two is followed by a commit, so kills can come faster than progress does.
        elastic |= {"cluster.max_restarts": args.faults}
        job = shrink(tiny_config(write_corpus(Path(scratch, "corpus"))), f"{scratch}/run", 10**6, elastic)
        with local_cluster() as cluster:
            cluster.add_node(2)
            with FaultInjector(job) as run:
                run.next_checkpoint()
                tally = soak(run, cluster, args.seed, args.faults)
        assert_no_checkpoint_lost(run)
        comparison = compare_with_one_process(job)
    print(f"Faults: {dict(tally)}. Checkpoints committed: {len(run.seen('checkpoint'))}, none lost.\n{comparison}")
    sys.exit(not comparison.passed)


if __name__ == "__main__":
    main()
