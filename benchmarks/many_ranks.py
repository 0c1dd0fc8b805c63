"""The real driver and mailbox, with simulated ranks that hold a model of 70 billion parameters.

python -m benchmarks.many_ranks [RANKS...]
"""

import os
import pickle
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import ray

from benchmarks.simulated_ranks import TENSOR, Workers, slices_of, write_sparse
from raymega.checkpoint.boxes import CHECKSUM, StoredTensors
from raymega.checkpoint.manifest import FILE, read_manifest
from raymega.job.messages import ShardWritten
from raymega.job.progress import Progress
from raymega.launch import protocol
from raymega.launch.driver.capacity import Capacity
from raymega.launch.driver.dispatch import receive
from raymega.launch.driver.open_run import open_run
from raymega.launch.driver.rank_group import RankGroup
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.launch.rank.main import heartbeat_seconds
from raymega.launch.ray.mailbox import Mailbox
from raymega.launch.ray.session import ray_session
from raymega.launch.worker.main import worker_name
from raymega.storage.paths import LocalPath
from tests.tiny import tiny_job, write_corpus

SAVES = 4  # with run.keep_last=2, so that old ones are deleted too
LIMITS = {"driver blocked, s": 0.2, "read by a rank, MB": 2.0, "fault seen, s": 1.0}


class TimedWorkers(WorkerGroup):
    """Notes how long the driver is away from the mailbox, and when it gives the order to kill the ranks."""

    def __init__(self, *arguments):
        super().__init__(*arguments, controllers=None)
        self.marks = []  # the start and end of each poll
        self.killing_at = None

    def poll(self):
        began = time.monotonic()
        envelopes = super().poll()
        self.marks.append((began, time.monotonic()))
        return envelopes

    def send(self, messages):
        if any(isinstance(message, protocol.KillRank) for message in messages.values()):
            self.killing_at = time.monotonic()
        super().send(messages)

    def longest_away(self, since, until):
        gaps = [(left, back - left) for (_, left), (back, _) in pairwise(self.marks)]
        return max(seconds for left, seconds in gaps if since < left < until)


def save_then_fail(run, ranks, actor, originals, indexes):
    """Return when the saves began, and when a rank was lost: as the last one's messages arrive."""
    while not ranks.loaded:
        time.sleep(0.1)
    time.sleep(3)
    began = time.monotonic()
    for step in range(1, SAVES + 2):
        messages = []
        for rank, index in enumerate(indexes):
            file = run.store.rank_file(step, ranks.start.token, rank)
            file.path.parent.mkdir(parents=True, exist_ok=True)
            os.link(originals / index.file.name, file.path)
            named = replace(index, file=index.file._replace(name=file.name))
            messages.append(pickle.dumps(ShardWritten(Progress(step), rank, len(indexes), named, 0, 0)))
        ray.get(actor.send_all.remote(messages))
        while step <= SAVES and run.commits.saved_step < step:
            assert not run.commits.last_error, run.commits.last_error
            time.sleep(0.5)
    return began, ray.get(actor.lose_a_rank.remote())


def read_as_a_rank(folder, num_ranks):
    """Return the bytes of manifest and checksums, and the seconds, that a rank needs after a node was lost."""
    wanted = slices_of(num_ranks // 2, num_ranks - TENSOR)
    began = time.process_time()
    manifest = read_manifest(folder)
    stored = StoredTensors(folder, manifest)
    files = set()
    for name, each in wanted.items():
        files |= {box.file for box in stored.boxes(name, tuple((side.start, side.stop) for side in each.box))}
    seconds = time.process_time() - began
    tables = sum(file.num_slices * CHECKSUM.itemsize for file in manifest.files if file.name in files)
    return (folder / FILE).stat().size + tables, seconds


def measure(num_ranks, scratch):
    originals = scratch / "originals"
    indexes = [write_sparse(LocalPath(originals / str(rank)), rank, num_ranks) for rank in range(num_ranks)]
    job = tiny_job(write_corpus(scratch), "gpt", scratch / "run", run__keep_last=2)
    mailbox = Mailbox()
    with open_run(job, quiet=True) as run, ThreadPoolExecutor(1) as pool:
        workers = TimedWorkers(run, Capacity(job.config, embedded=True), mailbox)
        names = [worker_name(workers.name, rank) for rank in range(num_ranks)]
        workers._rooms = dict.fromkeys(names, ("node", None))
        interval = heartbeat_seconds(job.config.cluster.hang_seconds)
        actor = ray.remote(Workers).options(num_cpus=0).remote(mailbox, names, interval)
        actor.serve.remote()
        while len(workers.info) < num_ranks:
            receive(run, workers)
        ranks = RankGroup(run, workers, names)
        script = pool.submit(save_then_fail, run, ranks, actor, originals, indexes)
        with mock.patch.object(workers.capacity, "probe_node"):
            fault = ranks.run(lambda _: script.done() and bool(script.exception()))
        began, lost_at = script.result()
        assert fault.kind == "killed" and not workers.lost, (fault, workers.lost)
        ray.kill(actor)
        mailbox.close()
        size, seconds = read_as_a_rank(run.store.folder(run.commits.saved_step), num_ranks)
    return {
        "driver blocked, s": workers.longest_away(began, lost_at),
        "read by a rank, MB": size / 1e6,
        "parsed by a rank, s": seconds,
        "fault seen, s": workers.killing_at - lost_at,
    }


def main(sizes):
    missed = False
    with ray_session(min_cpus=1):
        for num_ranks in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                figures = measure(num_ranks, Path(scratch))
            print(
                f"{num_ranks} ranks:", "; ".join(f"{name} {value:.3f}" for name, value in figures.items()), flush=True
            )
            missed |= any(figures[name] >= limit for name, limit in LIMITS.items())
    raise SystemExit(missed)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [64, 256, 1024])
