"""The training loop of one rank."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch.distributed as dist

from raymega.checkpoint.manifest import read_manifest
from raymega.checkpoint.store import Store
from raymega.checkpoint.tensors import read_slices
from raymega.data.batch import MicroBatch
from raymega.engine.engine import Engine, Measured
from raymega.engine.evaluation import evaluate
from raymega.engine.feed import BatchRequest, Build, Feed, Load, StepData, local_feed, prefetch
from raymega.engine.guard import Guard, Verdict
from raymega.engine.process import peak_memory_bytes, peak_tflops
from raymega.engine.profiler import Profiler
from raymega.engine.saver import Saver
from raymega.engine.stragglers import Stragglers
from raymega.engine.verification import verify_kernels
from raymega.errors import DamagedCheckpoint
from raymega.job.job import Job
from raymega.job.messages import Busy, Ended, Event, Heartbeat, Link, Loaded, Message, Metrics, Start, finite, loss_name
from raymega.optim.scaling import LossScale
from raymega.parallel.mesh import Mesh
from raymega.storage.paths import storage_path

_SAMPLES_PER_REQUEST = 1024  # so that building a huge batch shows progress


class Loop:
    """Every method that steps, evaluates or loads is collective over the world."""

    def __init__(self, job: Job, start: Start, mesh: Mesh, link: Link, build: Build) -> None:
        self._last_step, job = job.last_step, job.during(start.replay)
        if start.micro_batch is not None:
            job = replace(
                job, config=replace(job.config, layout=replace(job.config.layout, micro_batch=start.micro_batch))
            )
        self.job, self.start, self.world, self.link, self.build = job, start, mesh.world, link, build
        config = job.config
        self.verified = verify_kernels(job, mesh, self._heartbeat)
        self.engine = Engine(job, mesh, self.verified.kernels)
        self.guard = Guard(config, start.rollbacks)
        run_dir = storage_path(config.run.dir) if start.claim is None else start.claim.folder
        self.saver = Saver(Store(run_dir), start.token, mesh.world, link)
        self.stragglers = Stragglers(mesh.world.size, mesh.stage_group.size)
        scale = start.progress.loss_scale or LossScale.initial(config.optim.loss_scale)
        self.progress = replace(start.progress, loss_scale=scale if config.train.precision == "fp16" else None)
        self._saved_at = time.monotonic()
        self._deadline = time.monotonic() + start.seconds_left
        self._busy_seconds = 0.0
        self._phases: dict[str, float] = {}
        self.profiler = Profiler(config.run.profile, config.run.nsight, mesh, self.engine.stopwatch, link)
        self._peak_tflops = config.run.peak_tflops or peak_tflops(mesh.device, config.train.precision)

    def run(self, feed: Feed) -> Ended:
        if damage := self._load():
            return Ended("damaged", self.progress.step, damage)
        self._tell(self._loaded())
        if self.start.save_first:
            self._save(last=False)
        if self.start.replay is not None:
            feed = local_feed  # any other reads the job's own blend and batch size
        steps = self.job.batches(self.progress.step, self.progress.samples)
        try:
            with contextlib.closing(prefetch(feed(self._loader("train"), self.engine.splitter, steps))) as data:
                return self._train(data)
        finally:
            self.saver.wait()

    def _loader(self, split: Literal["train", "valid"]) -> Load:
        start, splitter = self.start, self.engine.splitter
        count = max(1, _SAMPLES_PER_REQUEST // splitter.micro_batch)

        def load(samples: range) -> list[MicroBatch]:
            batches: list[MicroBatch] = []
            for first in range(0, len(splitter.cut(samples)), count):
                if first:
                    self._heartbeat()
                request = BatchRequest(split, start.progress, splitter, samples, start.replay, (first, first + count))
                batches += self.build(request)
            return batches

        return load

    def _train(self, data: Iterator[StepData]) -> Ended:
        run = self.job.config.run
        if self.job.steps == 0:
            self._evaluate()
        while (step := self.progress.step + 1) <= self.job.last_step:
            self.profiler.before(step)
            verdict, (pause, overdue, late) = self._step(data)
            if verdict.leave_out:
                return Ended("rollback", step, verdict.note, verdict.leave_out)
            if step == self.job.steps or step in run.eval_at or _due(step, run.eval_every):
                with self.engine.stopwatch("evaluation"):
                    self._evaluate()
            last = step == self._last_step or late
            ending = last or pause or (self.start.replay is not None and step == self.start.replay.until)
            if ending or overdue or _due(step, run.checkpoint_every):
                with self.engine.stopwatch("saving"):
                    self._save(ending)
            self.profiler.after(step, self._phases, ending=ending)
            if ending:
                return Ended("done" if last else "paused" if pause else "replayed", step)
        return Ended("done", self.progress.step)

    def _step(self, data: Iterator[StepData]) -> tuple[Verdict, list[bool]]:
        """Return the guard's verdict, and whether to pause, to save by the clock, and to stop by the clock."""
        began, before = time.perf_counter(), self.progress
        with self.engine.stopwatch("data"):
            item = next(data)
        data_seconds = time.perf_counter() - began
        assert (item.step, item.samples.start) == (before.step + 1, before.samples), "the feed lost its place"
        scale = before.loss_scale.value if before.loss_scale else 1.0
        measured = self.engine.forward_backward(item.batches, scale, self._signals(), self._heartbeat)
        verdict = self.guard.judge(before, len(item.samples), measured.loss, measured.grad_norm)
        self.progress = verdict.progress
        lr = self.job.learning_rate(before)
        if verdict.apply:
            self.engine.update(lr, self.progress.updates, measured.grad_norm, scale)
        self._phases = self.engine.stopwatch.take()
        self._busy_seconds = data_seconds + self._phases["forward"]
        details = {"data_seconds": data_seconds, "streamed": int(item.streamed), "skipped": int(not verdict.apply)}
        details |= {"loss_scale": scale} if before.loss_scale else {}
        self._tell(Metrics(self._record(measured, lr, time.perf_counter() - began) | details))
        self._remark(verdict, item, measured.shared[3:])
        self._heartbeat()
        return verdict, [votes > 0 for votes in measured.shared[:3]]

    def _signals(self) -> list[float]:
        """What only this rank knows. It rides on the step's last reduction, so that all ranks act on it together."""
        minutes = self.job.config.run.checkpoint_minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        busy = [self._busy_seconds * (rank == self.world.rank) for rank in range(self.world.size)]
        return [self.link.pause_requested(), overdue, time.monotonic() > self._deadline, *busy]

    def _record(self, measured: Measured, lr: float, seconds: float) -> dict[str, Any]:
        tflops = measured.flops / seconds / self.world.size / 1e12
        return {
            "step": self.progress.step,
            "loss": finite(measured.loss),
            "lr": lr,
            "grad_norm": finite(measured.grad_norm),
            "tokens": measured.tokens,
            "seconds": seconds,
            "workers": self.world.size,
            "time": time.time(),
            "samples": self.progress.samples,
            "tflops": tflops,
            **({"mfu": tflops / self._peak_tflops} if self._peak_tflops else {}),
            "peak_memory_bytes": peak_memory_bytes(self.engine.mesh.device),
            **{loss_name(term): finite(loss) for term, loss in measured.losses.items()},
        }

    def _remark(self, verdict: Verdict, item: StepData, busy: list[float]) -> None:
        if verdict.note and not verdict.leave_out:
            details = {"step": item.step, "samples": [item.samples.start, item.samples.stop], "level": "warning"}
            self._tell(Event("guard" if verdict.apply else "skip", verdict.note, details))
        for rank in self.stragglers.observe(busy):
            message = (
                f"Rank {rank} is slow: data and forward take it {busy[rank]:.2f} s a step, "
                f"against {min(busy):.2f} s on the fastest rank."
            )
            self._tell(Event("slow", message, {"step": item.step, "rank": rank, "level": "warning"}))

    def _evaluate(self) -> None:
        if self.job.data.valid is not None:
            self._tell(Busy("Evaluating."))
            evaluate(self.engine, self.job.data.valid, self._loader("valid"), self.progress.step, self.link)

    def _save(self, last: bool) -> None:
        self._tell(Busy("Saving a checkpoint."))
        self.saver.save(self.engine.state(), self.progress, background=self.job.config.run.async_save and not last)
        self._saved_at = time.monotonic()

    def _load(self) -> str | None:
        """Return what is wrong with the checkpoint, if any rank finds it damaged."""
        damage: list[str | None] = [None] * self.world.size
        try:
            if self.start.checkpoint is None:
                self.engine.initialise(self._heartbeat)
            else:
                folder = storage_path(self.start.checkpoint)
                read_slices(folder, read_manifest(folder), self.engine.state(), self._heartbeat)
        except DamagedCheckpoint as error:
            damage[self.world.rank] = str(error)
        if self.world.size > 1:
            dist.all_gather_object(damage, damage[self.world.rank])
        return next(filter(None, damage), None)

    def _loaded(self) -> Loaded:
        mesh, batch = self.engine.mesh, self.job.config.train.global_batch
        parts = self.engine.splitter.cut(range(batch))
        idle = max(0, mesh.dp_group.size - batch) * mesh.tp_group.size * mesh.pp_group.size
        stages = f"x pipeline {mesh.pp_group.size} " if mesh.pp_group.size > 1 else ""
        summary = (
            f"{self.engine.num_parameters:,} parameters on {self.world.size} {mesh.device.type} "
            f"worker{'s' * (self.world.size > 1)} (tensor {mesh.tp_group.size} {stages}x data {mesh.dp_group.size}), "
            f"micro-batch {len(parts[0])}" + (f"; a batch of {batch} leaves {idle} of them idle" if idle else "")
        )
        kernels = self.engine.kernels
        if kernels.fused_attention:
            summary += f", {kernels.attention} attention" + (" or torch's flash" if kernels.flash_attention else "")
        return Loaded(self.world.size, len(parts[0]), summary, kernels.names, self.verified.warnings)

    def _heartbeat(self) -> None:
        self.link.send(Heartbeat())

    def _tell(self, message: Message) -> None:
        """Send what every rank knows, once."""
        if self.world.rank == 0:
            self.link.send(message)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
