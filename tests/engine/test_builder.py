"""The process that builds a rank's batches: what it returns, what it raises, and when it ends."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import pytest

from raymega.data.batch import BatchSplitter
from raymega.data.sample import Sample
from raymega.engine.batch_builder import BatchBuilder, building
from raymega.engine.feed import BatchRequest, build_batches
from raymega.errors import DataError
from raymega.job.progress import Progress
from tests.processes import Watched, user_environment, wait_until
from tests.tiny import column, events, tiny_job

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # pytest's process has threads

REQUEST = BatchRequest("train", Progress(), BatchSplitter(0, 1, 8), range(8))


@dataclass
class Calling:
    samples: Any


def builder_of(job):
    return BatchBuilder(job, pickle.dumps(job))


def job_that_calls(corpus, function):
    job = tiny_job(corpus)
    return replace(job, data=replace(job.data, train=Calling(function)))


def test_two_threads_each_get_the_batches_that_the_rank_would_build(corpus):
    job, share = tiny_job(corpus), BatchSplitter(1, 3, 2)
    requests = [
        BatchRequest(split, Progress(), share, range(n, n + 8)) for n in range(9) for split in ("train", "valid")
    ]
    with builder_of(job) as builder, ThreadPoolExecutor(2) as threads:
        built = list(threads.map(builder.build, requests))
    with np.printoptions(threshold=sys.maxsize):
        assert repr(built) == repr([build_batches(job, request) for request in requests])


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def local_error():
    class Local(Exception):
        pass

    return Local("cannot be pickled")


ERRORS = [DataError("row 3 is damaged"), KeyError("ids"), NeedsTwo(1, 2), local_error()]


@dataclass
class Broken:
    number: int

    def broken_samples(self, indices):
        raise ERRORS[self.number]


@pytest.mark.parametrize("number", range(len(ERRORS)))
def test_a_dataset_s_error_keeps_its_type_its_text_and_its_frames(corpus, number):
    error, job = ERRORS[number], job_that_calls(corpus, Broken(number).broken_samples)
    with builder_of(job) as builder, pytest.raises(type(error)) as caught:
        builder.build(REQUEST)
    assert str(caught.value) == str(error)
    assert "in broken_samples" in "".join(traceback.format_exception(caught.value))


def die(indices):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_builder_that_dies_is_an_error_each_time_it_is_asked(corpus):
    with builder_of(job_that_calls(corpus, die)) as builder:
        for _ in range(2):
            with pytest.raises(ChildProcessError, match="builds batches ended with SIGKILL"):
                builder.build(REQUEST)


class FromAFile:
    """Each sample is as long as the next byte of a file that it keeps open."""

    def __init__(self, path):
        self.path, self.file = path, open(path, "rb", buffering=0)  # noqa: SIM115

    def __reduce__(self):
        return FromAFile, (self.path,)

    def samples(self, indices):
        with subprocess.Popen(["sleep", "1000"]) as helper:
            helper.terminate()
        return [Sample(np.arange(self.file.read(1)[0]), {}, {"lm": 1}) for _ in indices]


def test_the_builder_has_files_of_its_own_and_can_end_a_subprocess(corpus, tmp_path):
    (tmp_path / "lengths").write_bytes(bytes(range(1, 20)))
    job, dataset = tiny_job(corpus), FromAFile(tmp_path / "lengths")
    with builder_of(replace(job, data=replace(job.data, train=dataset))) as builder, dataset.file:
        dataset.file.read(5)  # as `score` might
        assert builder.build(REQUEST)[0].stream.lengths.tolist() == list(range(1, 9))


def test_data_that_cannot_be_pickled_is_built_by_the_rank(corpus, capsys):
    lock, real = threading.Lock(), tiny_job(corpus).data.train
    with building(job_that_calls(corpus, lambda indices: lock and real.samples(indices))) as build:
        assert len(build(REQUEST)[0].stream.lengths) == 8
    assert "builds its own batches" in capsys.readouterr().out


SCRIPT = """
import os, pathlib, sys, time
sys.modules["cloudpickle"] = None
import numpy as np
import raymega
from raymega.toolkit import Datasets, Gpt, Sample

RANK_PID = os.getpid()

class Counting:
    size = 16

    def samples(self, indices):
        assert os.getpid() != RANK_PID
        while pathlib.Path("stall").exists():
            pathlib.Path("stalled").touch()
            time.sleep(0.1)
        rows = [(index + np.arange(9)) % 50 for index in indices]
        return [Sample(row[:-1], {"labels": row[1:]}, {"lm": 8}) for row in rows]

class CountingGpt(Gpt):
    def load(self, config):
        return Datasets(Counting(), Counting(), None, 50, None, {"data.paths": "counting"})

settings = {"task": {"kind": "gpt"}, "model": {"num_layers": 1, "hidden_size": 32}, "data": {"paths": "made up"}}
run = {"dir": "run", "mlflow": False, "eval_every": 1}
raymega.train(settings | {"run": run}, {"train.steps": 10**6, "cluster.device": "cpu"}, task=CountingGpt())
"""


@pytest.fixture
def rank(tmp_path):
    """A user's script with no main guard, started as torchrun starts a rank, after it has trained and evaluated."""
    (tmp_path / "script.py").write_text(SCRIPT)
    rendezvous = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment = user_environment(tmp_path / "home") | rendezvous | {"GLOO_SOCKET_IFNAME": "lo"}
    with Watched([sys.executable, "script.py"], env=environment, cwd=tmp_path) as run:
        assert run.wait(until=lambda: column(tmp_path / "run", "valid_loss")) is None, run.output
        yield run


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_still_saves(rank, tmp_path, number):
    os.killpg(rank.process.pid, number)
    rank.wait()
    assert events(tmp_path / "run", "end")[0]["status"] == "interrupted", rank.output
    assert events(tmp_path / "run", "checkpoint")[-1]["step"] == len(column(tmp_path / "run"))
    assert not rank.survivors()


def test_a_busy_builder_dies_with_a_rank_that_is_killed(rank, tmp_path):
    (tmp_path / "stall").touch()
    wait_until((tmp_path / "stalled").exists)
    (builder,) = psutil.Process(rank.process.pid).children()
    assert builder in rank.survivors()
    rank.process.kill()
    wait_until(lambda: builder not in rank.survivors())
