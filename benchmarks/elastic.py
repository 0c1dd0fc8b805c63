"""What snapshots cost with no fault, how long a grow stops training, and what one slow worker costs.

python benchmarks/elastic.py [copies] [grow] [unequal]

Each trains a GPT of 3.3M parameters in fp32, in steps of about a second, on two nodes of one CPU thread.
"""

import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from raymega.launch.ray.local_cluster import local_cluster
from raymega.tasks.task import Gpt
from raymega.verify.fault_injector import FaultInjector
from tests.tiny import tiny_job, write_corpus

LAYERS, WIDTH, HEADS, SEQ_LEN, BATCH = 4, 256, 4, 128, 48
BLOCK = 4  # steps with snapshots, and then as many without


@contextmanager
def training(scratch, task=None, **overrides):
    settings = {"model__num_layers": LAYERS, "model__hidden_size": WIDTH, "model__num_heads": HEADS}
    settings |= {"data__seq_len": SEQ_LEN, "train__global_batch": BATCH, "train__precision": "fp32"}
    settings |= {"train__steps": 10**6, "optim__lr": 1e-4, "run__checkpoint_minutes": None}
    settings |= {"cluster__workers": [1, 2], "cluster__threads_per_worker": 1, "cluster__grow_seconds": 0}
    job = tiny_job(write_corpus(Path(scratch, "corpus")), "gpt", f"{scratch}/run", task, **settings | overrides)
    with local_cluster() as cluster:
        for _ in range(2):
            cluster.add_node(1)
        with FaultInjector(job, step_seconds=0) as run:
            run.wait_until(lambda: len(run.steps) > 24 and run.steps[-1]["workers"] == 2)  # Ray Data has started too
            yield run


def next_steps(run, count):
    """Wait for so many more steps. Return each one's number with the seconds from its end to the next one's."""
    first = len(run.steps)
    run.wait_until(lambda: len(run.steps) > first + count)
    return [(a["step"], b["time"] - a["time"]) for a, b in pairwise(run.steps[first : first + count + 1])]


def mean_seconds(run, count):
    return statistics.fmean(seconds for _, seconds in next_steps(run, count))


@dataclass(frozen=True)
class Alternating(Gpt):
    """Takes no snapshots in every other block of steps, so that a drift of the machine falls on both kinds."""

    log: str = field(compare=False)

    def head(self, arch, tp_group, kernels):
        from raymega.engine.snapshotter import Snapshotter

        take = Snapshotter.take

        def take_in_even_blocks(snapshots, progress, saving):
            if progress.step // BLOCK % 2 == 0:
                with open(self.log, "a") as file:
                    print(progress.step, file=file)
                take(snapshots, progress, saving)

        Snapshotter.take = take_in_even_blocks
        return super().head(arch, tp_group, kernels)


def copies(scratch):
    log = Path(scratch, "taken")
    with training(scratch, Alternating(str(log))) as run:
        steps = next_steps(run, 30 * BLOCK)
    allowed = {step: seconds for step, seconds in steps if step // BLOCK % 2 == 0}
    others = [seconds for step, seconds in steps if step not in allowed]
    taken = allowed.keys() & set(map(int, log.read_text().split()))
    on, off = statistics.fmean(allowed.values()), statistics.fmean(others)
    error = (statistics.variance(allowed.values()) / len(allowed) + statistics.variance(others) / len(others)) ** 0.5
    print(
        f"A step takes {on:.3f} s with snapshots, which followed {len(taken)} of {len(allowed)} steps, and {off:.3f} s "
        f"without: {on / off - 1:.1%} more, with a standard error of {error / off:.1%}."
    )


def grow(scratch):
    with training(scratch) as run:
        for rank in (0, 1, 0):
            run.through(partial(run.kill_worker, rank), 2)
            next_steps(run, 3)
    assert len(run.seen("checkpoint")) == 1  # as it stopped
    for event in run.seen("resize"):
        first = next(step for step in reversed(run.steps) if step["step"] == event["step"])
        print(f"{event['cause']}: {event['message']} The first step after it took {first['seconds']:.2f} s.")


@contextmanager
def at_half_speed(pid):
    """Suspend a process for every other 10 ms."""
    over = threading.Event()

    def throttle():
        while not over.is_set():
            for number in (signal.SIGSTOP, signal.SIGCONT):
                os.kill(pid, number)
                time.sleep(0.01)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def unequal(scratch):
    with training(scratch) as run:
        before = mean_seconds(run, 15)
        with at_half_speed(run.ranks[1]["pid"]):
            equal = mean_seconds(run, 5)
            run.wait_until(lambda: run.seen("shares"))
            next_steps(run, 12)
            balanced = mean_seconds(run, 20)
            shares = run.seen("shares")[-1]["shares"]
    ideal = before / 0.75
    print(
        f"A step takes {before:.2f} s. With one worker at half speed it takes "
        f"{equal:.2f} s in equal shares, {ideal / equal:.0%} of the ideal throughput, and {balanced:.2f} s in shares "
        f"of {shares}, {ideal / balanced:.0%}."
    )


if __name__ == "__main__":
    parts = {"copies": copies, "grow": grow, "unequal": unequal}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
