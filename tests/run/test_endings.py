"""Any ordinary way of ending a job saves it, and what the ranks print is kept."""

import contextlib
import os
import signal
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

import raymega
from raymega.config.load import dump_config
from raymega.run import logs
from raymega.run.logs import RankLogs
from raymega.storage.paths import storage_path
from raymega.tasks.task import Gpt
from tests.processes import Watched, user_environment
from tests.tiny import column, events, tiny_config


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_saves_and_leaves_nothing(corpus, tmp_path, number):
    folder, scratch = tmp_path / "run", tmp_path / "scratch"
    scratch.mkdir()
    config = tiny_config(corpus, "gpt", folder, train__steps=10**6, optim__lr=1e-4, cluster__workers=2)
    (tmp_path / "job.yaml").write_text(dump_config(config))
    environment = user_environment(tmp_path / "home") | {"TMPDIR": str(scratch)}
    with Watched([sys.executable, "-m", "raymega", "train", "job.yaml"], env=environment, cwd=tmp_path) as run:
        run.wait(until=lambda: len(column(folder)) > 3)
        driver = psutil.Process(run.process.pid)
        processes = {driver, *driver.children(recursive=True), *run.survivors()}
        assert {rank["pid"] for rank in events(folder, "start")[0]["ranks"]} < {each.pid for each in processes}
        for process in sorted(processes, key=lambda each: -each.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert run.wait() == 128 + number, run.output
        run.assert_gone()
    assert events(folder, "checkpoint")[-1]["step"] == len(column(folder))
    assert not events(folder, "fault")
    assert not list(scratch.glob("raymega-*"))


@dataclass(frozen=True)
class Talkative(Gpt):
    def head(self, model, tensor, kernels):
        print("from print")
        warnings.warn("from a warning", stacklevel=1)
        os.write(1, b"NCCL INFO from C\n")
        return super().head(model, tensor, kernels)


@pytest.mark.slow
def test_what_a_rank_prints_reaches_the_run_folder_and_rays_logs(ray_cluster, corpus, tmp_path):
    from ray._private.worker import global_worker

    raymega.train(tiny_config(corpus, "gpt", tmp_path, train__steps=1, cluster__workers=2), task=Talkative())
    rays = "".join(file.read_text() for file in Path(global_worker.node.get_logs_dir_path()).glob("worker-*.err"))
    for words in ("from print", "UserWarning: from a warning", "NCCL INFO from C"):
        assert all(words in (tmp_path / f"logs/rank-0000{rank}.log").read_text() for rank in (0, 1))
        assert rays.count(words) >= 2


def test_a_log_keeps_its_end_across_drivers_and_is_bounded(tmp_path):
    for text in (b"first\n", b"second\n"):
        kept = RankLogs(storage_path(tmp_path))
        kept.add(0, text)
        kept.add(1, b"x" * logs.MAX_BYTES + text)
        kept.close()
    assert kept.file(0).read() == b"first\nsecond\n"
    long = kept.file(1).read()
    assert len(long) == logs.MAX_BYTES and long.startswith(b"[Earlier") and long.endswith(b"second\n")
