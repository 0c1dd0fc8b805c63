"""A worker's part in snapshots, played in this process with its real keeper, holder and sockets."""

import queue
import threading
from contextlib import contextmanager

from raymega.engine.snapshotter import Snapshotter, load_snapshot
from raymega.job.messages import SnapshotLayout, SnapshotTaken, Start
from raymega.job.progress import Progress
from raymega.launch.driver.catalog import Catalog
from raymega.launch.protocol import StartRank
from raymega.launch.worker.keeper import Keeper
from raymega.parallel.mesh import Group
from raymega.snapshots.holder import Holder
from raymega.snapshots.link import HolderLink, SnapshotPlan

SECRET = b"s" * 32


@contextmanager
def holders(count):
    made = [Holder("127.0.0.1", SECRET) for _ in range(count)]
    for holder in made:
        threading.Thread(target=holder.serve, daemon=True).start()
    try:
        yield made
    finally:
        for holder in made:
            holder.close()


class OneRank:
    """A rank whose worker has the first of two holders, and sends to the second."""

    def __init__(self, state, mesh, pair, token="a" * 8, share=1.0):
        self.pair, self.token = pair, token
        self.catalog, self.messages, self.warnings = Catalog(share), [], []
        plan = SnapshotPlan(share, "here", pair[1].endpoint, "there", None)
        request = StartRank(Start(token, Progress()), 0, 1, 1, None, 1, (), plan)
        keeper = Keeper(pair[0], request, lambda: None, self.warnings.append, SECRET)
        pair[1].begin(token, None)
        done = queue.SimpleQueue()

        def send(message):
            if replicate := keeper.handle(message):
                done.put(replicate())

        link = HolderLink(plan, SECRET, "127.0.0.1", list(keeper.buffers), 0, send, done)
        self.snapshots = Snapshotter(link, state, mesh, self)
        self.snapshots.loaded(Progress(), saving=False)

    def send(self, message):
        self.messages.append(message)
        if isinstance(message, SnapshotLayout | SnapshotTaken):
            self.catalog.add(self.token, message)

    def newest(self, living=(0, 1)):
        for number, holder in enumerate(self.pair):
            self.catalog.held[number] = {copy: sealed.table_crc32 for copy, sealed in holder.copies().items()}
        return self.catalog.newest_whole({number: self.pair[number].endpoint for number in living})


def restore(snapshot, state):
    plan = SnapshotPlan(0, "here", None, None, snapshot.key, snapshot.copies)
    load_snapshot(HolderLink(plan, SECRET, "127.0.0.1", [], 0, None, None), Group(), state, lambda: None)
