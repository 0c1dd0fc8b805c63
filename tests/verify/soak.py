"""Seeded faults at random moments. The suite runs a few, and benchmarks/soak.py many."""

import os
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import chain, pairwise
from pathlib import Path

from raymega.checkpoint.boxes import verify
from raymega.snapshots import wire
from raymega.storage.paths import storage_path
from raymega.tasks.task import Gpt


def kill_ranks(run, rng, count):
    """SIGKILL a rank `count` times, every other time while a save is being written. Return how many hit a save."""
    return sum(strike(run, rng, partial(run.kill_rank, rng.randrange(len(run.ranks))), n % 2) for n in range(count))


def is_saving(run):
    drafts = Path(run.job.config.run.dir, "checkpoints").glob(".partial-*")
    return any(not draft.name.endswith("-00000000") for draft in drafts)  # those are being deleted


def strike(run, rng, action, during_save):
    """Return whether a save was under way when `action` was done."""
    if during_save:
        run.wait_until(partial(is_saving, run))
    else:
        time.sleep(rng.uniform(0, 1))
    hit = is_saving(run)
    run.through(action)
    return hit


@dataclass(frozen=True)
class Ambushed(Gpt):
    """GPT with steps of `seconds` or more. If `folder` has a file `MOMENT-RANK`, that rank stands still at that moment.

    It first renames the file to `reached-PID`, so that a fault can be made to fall just then.
    """

    folder: str = field(compare=False)
    seconds: float = field(default=0.15, compare=False)

    def __setstate__(self, state):
        vars(self).update(state)
        if "raymega.launch.worker.main" in sys.modules:
            self._ambush_worker()
        elif "raymega.launch.rank.main" in sys.modules:
            self._ambush_rank()

    def _is_reached(self, moment, rank):
        with suppress(FileNotFoundError):
            Path(self.folder, f"{moment}-{rank}").rename(Path(self.folder, f"reached-{os.getpid()}"))
            return True
        return False

    def _ambush_rank(self):
        from raymega.engine.engine import Engine
        from raymega.engine.snapshotter import Snapshotter

        update, take = (getattr(each, "__wrapped__", each) for each in (Engine.update, Snapshotter.take))

        @wraps(update)
        def slow_update(engine, *args):
            time.sleep(self.seconds)
            update(engine, *args)
            if self._is_reached("update", engine.mesh.world.rank):
                time.sleep(10**6)

        @wraps(take)
        def broken_take(snapshots, *args, **kwargs):
            if self._is_reached("copy", snapshots._world.rank):
                half = snapshots._sources[: len(snapshots._sources) // 2]
                snapshots._sources = chain(half, iter(lambda: time.sleep(10**6), 0))
            return take(snapshots, *args, **kwargs)

        Engine.update, Snapshotter.take = slow_update, broken_take

    def _ambush_worker(self):
        put = getattr(wire.Client.put, "__wrapped__", wire.Client.put)

        @wraps(put)
        def broken_put(client, copy, file, size, table_crc32):
            if not self._is_reached("transfer", copy.rank):
                return put(client, copy, file, size, table_crc32)
            client._connection.sendall(wire.Request(True, copy, 0, size, table_crc32).pack(client._secret))
            client._connection.sendfile(file, 0, size // 2)
            time.sleep(5)

        wire.Client.put = broken_put


def ambush(run, moment, rank):
    """Return once that rank, or its worker, is in the middle of an update, a copy or a transfer."""
    folder = Path(run.job.task.folder)
    (folder / f"{moment}-{rank}").touch()

    def mark():  # the ranks may have been regrouped meanwhile, and the driver may not have said so yet
        return folder / f"reached-{run.ranks[rank]['worker_pid' if moment == 'transfer' else 'pid']}"

    run.wait_until(lambda: mark().exists())
    mark().unlink()


def soak(run, cluster, seed, count, node_size=1, weights=(16, 2, 1)):
    """Strike a run of `Ambushed` with faults of ranks, workers and nodes. Return how many fell of each kind.

    A lost node is replaced, and ranks are struck while it joins. A worker or a node is taken only while a second node
    has ranks, since otherwise both holders of a copy would go at once.
    """

    def has_two_nodes():
        return len({rank["node"] for rank in run.ranks}) > 1

    rng, tally = random.Random(seed), Counter()
    due = rng.choices(["rank", "worker", "node"], weights, k=count)
    while due:
        if "rank" not in due:
            run.wait_until(lambda: has_two_nodes() and run.steps[-1]["step"] > run.seen("start")[-1]["step"] + 1)
        kind = due[0] if has_two_nodes() else "rank"
        rank = rng.randrange(len(run.ranks))
        moments = ["any step", "update", "copy"] + ["transfer"] * has_two_nodes()
        moment = "save" if run.job.config.run.checkpoint_every and rng.random() < 0.08 else rng.choice(moments)
        if moment == "any step":
            time.sleep(rng.uniform(0, 0.6))
        elif moment == "save":
            run.wait_until(partial(is_saving, run))
        else:
            ambush(run, moment, rank)
        faults = len(run.seen("fault"))
        if kind == "node":
            node = run.ranks[rank]["node"]
            run.through(lambda node=node: (cluster.kill_node(node), cluster.add_node(node_size)))
        else:
            run.through(partial(run.kill_rank if kind == "rank" else run.kill_worker, rank))
        if kind != "rank" or len(run.seen("fault")) > faults:  # a rank may have just ended, for the run to grow
            due.remove(kind)
            tally.update([kind, f"during {moment}"])
    return tally


def assert_little_repeated(run):
    """Return the most steps, and the most seconds of work, that a fault made the run repeat."""
    assert not run.seen("fallback"), run.seen("fallback")
    assert not any(start["setback"] for start in run.seen("start"))
    most_steps = most_seconds = 0
    for before, start in pairwise(run.seen("start")):
        seconds = start["lost_worker_seconds"] / before["workers"]
        assert start["lost_steps"] <= 1 or seconds <= 1, start
        most_steps, most_seconds = max(most_steps, start["lost_steps"]), max(most_seconds, seconds)
    return most_steps, most_seconds


def assert_no_checkpoint_lost(run):
    """No start was from before the newest checkpoint, none that was due is missing, and every one kept is sound."""
    committed = 0
    for event in run.seen("checkpoint", "start", "damaged"):
        assert event["event"] != "damaged", event
        if event["event"] == "checkpoint":
            committed = event["step"]
        else:
            assert event["step"] >= committed if event["source"] == "memory" else event["step"] == committed, event
    if every := run.job.config.run.checkpoint_every:
        assert {*range(every, committed, every)} <= {event["step"] for event in run.seen("checkpoint")}
    kept = list(Path(run.job.config.run.dir, "checkpoints").iterdir())
    assert max(verify(storage_path(folder)).step for folder in kept) == committed
