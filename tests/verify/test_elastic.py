"""Real Ray clusters of several nodes, where things go wrong."""

import random
import re
import sys
from functools import partial

import pytest

from raymega.config.load import dump_config
from raymega.launch.ray.local_cluster import local_cluster
from raymega.verify.fault_injector import FaultInjector
from raymega.verify.miniature import compare_with_one_process, shrink
from tests.processes import Watched, user_environment
from tests.tiny import column, tiny_config
from tests.verify.soak import assert_no_checkpoint_lost, kill_ranks


@pytest.mark.slow
def test_a_run_goes_from_4_to_2_to_3_to_4_workers_and_stays_the_same_run(corpus, tmp_path):
    elastic = {"cluster.workers": [2, 4], "cluster.grow_seconds": 0, "run.checkpoint_every": 2}
    elastic |= {"cluster.max_restarts": 20}  # the kills may come faster than progress does
    job = shrink(tiny_config(corpus, "bert"), str(tmp_path), 10**6, elastic)
    with local_cluster() as cluster, FaultInjector(job) as run:
        run.wait_until(lambda: run.seen("waiting"))
        assert "needs 2 workers" in run.seen("waiting")[0]["message"]
        nodes = [cluster.add_node(2) for _ in range(2)]
        run.wait_until(lambda: run.seen("checkpoint") and run.steps[-1]["workers"] == 4)
        run.through(partial(run.kill_rank, 0), 4)
        run.through(partial(cluster.kill_node, nodes[0]), 2)
        kill_ranks(run, random.Random(0), 8)
        run.through(partial(cluster.add_node, 1), 3)
        run.through(lambda: nodes.append(cluster.add_node(1)), 4)
        run.through(partial(cluster.drain_node, nodes[-1], 30), 3)
        run.through(partial(run.kill_worker, 0), 2)

    assert compare_with_one_process(job).passed
    assert_no_checkpoint_lost(run)
    resizes = [(e["workers_before"], e["workers"], e["cause"]) for e in run.seen("resize")]
    assert resizes[-5:] == [(4, 2, "fault"), (2, 3, "grow"), (3, 4, "grow"), (4, 3, "drain"), (3, 2, "fault")]
    assert all(event["lost_steps"] == 0 < event["seconds"] for event in run.seen("resize") if event["cause"] != "fault")
    assert column(tmp_path, "step")[-1] == run.seen("checkpoint")[-1]["step"]  # it saved as it stopped
    assert "SIGKILL" in run.seen("fault")[0]["message"]


@pytest.mark.slow
def test_the_drill_command(corpus, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_config(tiny_config(corpus, "gpt", model__hidden_size=1024)))
    command = [sys.executable, "-m", "raymega", "drill", "job.yaml"]
    with Watched(command, env=user_environment(tmp_path / "home"), cwd=tmp_path) as run:
        assert run.wait() == 0, run.output
        run.assert_private()
        run.assert_gone()
        for line in ("Killed a rank", "Removed a node", "Added a node"):
            assert re.search(rf"{line}: back at step \d+ from memory", run.output)
        assert re.search(r"Damaged checkpoint .* from a checkpoint", run.output) and "The curves match" in run.output
