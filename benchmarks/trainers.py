"""Timing trainers against each other. All stay alive and take turns, so a host's drift reaches all alike."""

import importlib.util
import json
import math
import select
import shutil
import socket
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from children import Child

from raymega.config.architecture import Architecture
from raymega.data.batch import collate
from raymega.model.spec.flops import useful_flops
from raymega.model.spec.model import ModelSpec

HERE = Path(__file__).resolve().parent
# glibc then keeps freed memory. It speeds the peers up, and raymega's ranks set the same for themselves.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
_PATIENT = 10**6  # seconds; raymega must not take a wait for its turn for a hang


class TrainerError(Exception):
    pass


@dataclass(frozen=True)
class Turn:
    """The time and the work are those of the turn's mean step, over all ranks."""

    seconds: float
    tokens: float
    flops: float
    peak_memory_bytes: int  # of the rank that has held most, since it started
    kernels: list  # of the whole turn, if it was profiled


class Trainer:
    """A trainer's processes, which start at once and have `num_steps` steps to take after their warm-up.

    Without `num_steps` they end once they are warm, which leaves what they compiled in the cache.
    """

    def __init__(self, spec, log, num_steps=None, deadline=math.inf, use_ray=False):
        self.deadline, self.turns, self.error = deadline, [], None
        self._folder = Path(tempfile.mkdtemp(prefix="trainer-"))
        self.spec = _complete(spec, self._folder, num_steps)
        self.config, task = self.spec.load()
        self._data = task.load(self.config).train
        self._steps_done = spec.warm_up_steps
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(str(self._folder / "turns"))
        self._server.listen()
        self._connections = []
        program = HERE / ("run_raymega.py" if spec.is_raymega else "run_peer.py")
        arguments = [program, json.dumps(asdict(self.spec))]
        # With no rank in its environment, raymega starts its own workers on Ray.
        ranks = [{}] if use_ray and spec.is_raymega else _torchrun_variables(self.config.cluster.workers)
        allocator = {} if spec.is_raymega or spec.kind == "stock" else _KEEP_FREED_MEMORY
        self.children = [Child(arguments, rank | allocator, log) for rank in ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for child in self.children:
            child.kill()
        for connection in (self._server, *self._connections):
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def await_warm_up(self):
        for _ in range(self.config.cluster.workers):
            self._await(self._server)
            self._connections.append(self._server.accept()[0])
        self._reports()

    def take_turn(self, num_steps, profile=False):
        for connection in self._connections:
            connection.sendall(json.dumps({"steps": num_steps, "profile": profile}).encode() + b"\n")
        reports = self._reports()
        work = [self._work(step) for step in range(self._steps_done, self._steps_done + num_steps)]
        self._steps_done += num_steps
        self._check_record()
        return Turn(
            seconds=max(report["seconds"] for report in reports) / num_steps,
            tokens=statistics.fmean(tokens for tokens, _ in work),
            flops=statistics.fmean(flops for _, flops in work),
            peak_memory_bytes=max(report["peak_memory_bytes"] for report in reports),
            kernels=reports[0].get("kernels", []),
        )

    def record(self, name):
        """Return the lines that raymega has written to its metrics or its events. A peer has none."""
        file = self._folder / "run" / f"{name}.jsonl"
        whole_lines = file.read_text().rpartition("\n")[0] if file.exists() else ""
        return [json.loads(line) for line in whole_lines.splitlines()]

    def _check_record(self):
        for line in self.record("metrics")[-3:]:
            if line["skipped"]:
                raise TrainerError(f"step {line['step']} skipped its update, so its time means nothing")
            if line["tokens"] != self._work(line["step"] - 1)[0]:
                raise TrainerError(f"step {line['step']} trained on other tokens than the workload's")

    def _work(self, step):
        """Return the real tokens and the useful FLOPs of a step, counted from 0. They are the same for any trainer."""
        size = self.config.train.global_batch
        indices = range(step * size, (step + 1) * size)
        batch = collate(self._data.samples(indices), indices)
        arch = Architecture.of(self.config, self.config.model.vocab_size)
        return batch.num_tokens, useful_flops(ModelSpec.of(self.config.task, arch), batch)

    def _reports(self):
        lines = []
        for connection in self._connections:
            line = b""
            while not line.endswith(b"\n"):
                self._await(connection)
                received = connection.recv(2**16)
                if not received:
                    raise TrainerError(self.children[0].last_words())
                line += received
            lines.append(line)
        return [json.loads(line) for line in lines]

    def _await(self, readable):
        while not select.select([readable], [], [], 0.5)[0]:
            for child in self.children:
                if child.status is not None:
                    raise TrainerError(f"exit status {child.status}: {child.last_words()}")
            if time.monotonic() > self.deadline:
                raise TrainerError("it ran out of time")


def take_turns(trainers, num_rounds, num_steps):
    """Fill in each trainer's `turns`. One that fails is closed and gets an `error`; the others go on."""

    def attempt(trainer, action):
        if trainer.error is None:
            try:
                action(trainer)
            except (TrainerError, ConnectionError) as error:
                trainer.error = str(error)
                trainer.close()

    for trainer in trainers:
        attempt(trainer, Trainer.await_warm_up)
    for number in range(num_rounds):
        # The order alternates, so that a steady drift favours nobody.
        for trainer in reversed(trainers) if number % 2 else trainers:
            attempt(trainer, lambda trainer: trainer.turns.append(trainer.take_turn(num_steps)))


def speed_ratio(turns, peer_turns):
    """Return the median, the least and the greatest of the rounds' ratios of speed."""
    ratios = [peer.seconds / own.seconds for own, peer in zip(turns, peer_turns, strict=True)]
    return statistics.median(ratios), min(ratios), max(ratios)


def _complete(spec, folder, num_steps):
    config, _ = spec.load()
    num_replicas = config.cluster.workers // config.layout.tensor
    overrides = {
        "run.dir": str(folder / "run"),
        "run.mlflow": importlib.util.find_spec("mlflow") is not None,
        "run.checkpoint_minutes": None,
        "cluster.hang_seconds": _PATIENT,
        "cluster.max_restarts": 0,
        "layout.micro_batch": config.train.global_batch // num_replicas,  # one pass, so one call of the gate a step
        "train.steps": spec.warm_up_steps + (num_steps or 0) + 1,  # a turn ends inside the step after it
    }
    address = None if num_steps is None else str(folder / "turns")
    return replace(spec, overrides=spec.overrides | overrides, address=address)


def _torchrun_variables(size):
    """Return what torchrun would set for each rank. It would also put them in sessions that `Child` cannot end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]
    return [{name: str(value) for name, value in variables.items()} for variables in ranks]
