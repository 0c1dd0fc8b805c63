"""The CUDA tests, then raymega beside compiled transformers in bf16, within a budget of time.

Compilation takes longer than all else, so it comes first and on all cores: while the tests run, every trainer compiles
a two-layer copy of its model, whose blocks are those of the full one. The cases are then timed one at a time, from the
compiler's cache; tests that did not finish get the time that is left. Results go to the terminal and to $OUT, or else
gpu-results/, as they come.
"""

import argparse
import contextlib
import importlib.metadata
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from children import REPOSITORY, exit_on_sigterm
from gpu_report import NAMES, UNDROPPED, Report
from gpu_tests import collect_tests, unfinished_tests
from trainers import Trainer, TrainerError, take_turns
from turns import Spec
from workloads import TINY

from raymega.engine.process import peak_tflops


@dataclass(frozen=True)
class Case:
    workload: str
    # The trainers of one group are on the GPU together, and take turns.
    groups: tuple[tuple[str, ...], ...] = (("raymega", "tuned"),)


# The most valuable first, since the budget may end early.
CASES = {
    "bert-large-512": Case("bert-large-512"),
    "gpt-1.3b": Case("gpt-1.3b", groups=(("raymega",), ("tuned",))),  # either takes over half of 80 GB
    "bert-large-128": Case("bert-large-128"),
    "ul2-base": Case("ul2-base"),
    "keyed-dropout": Case("bert-large-512", groups=(("raymega", UNDROPPED),)),
}
WARM_UP_STEPS = 6  # changing lengths compile a block again, with dynamic shapes
ROUNDS, STEPS_PER_TURN, PROFILED_STEPS = 5, 5, 2
PREPARATION_SHARE = 0.5  # of the budget, at most, for the tests and compilation
CLOSING_SECONDS = 20  # of the budget, kept for ending processes and the summary


def specs(case, kinds, rehearse):
    return [Spec(kind, case.workload, _overrides(kind, rehearse), WARM_UP_STEPS) for kind in kinds]


def _overrides(kind, rehearse):
    overrides = {"train.precision": "bf16", "layout.compile": True, "cluster.workers": 1}
    if kind == UNDROPPED:
        overrides |= {"model.attention_dropout": 0, "layout.kernels": "auto" if rehearse else "triton"}
    if not rehearse:
        return overrides | {"cluster.device": "cuda", "cluster.threads_per_worker": 4}
    overrides |= TINY | {"train.global_batch": 8, "cluster.device": "cpu", "cluster.threads_per_worker": 1}
    if kind != "tuned":
        # A CPU's own attention, dropout and half-precision products break the graph.
        overrides |= {"model.attention_kernel": "fused", "model.dropout": 0, "train.precision": "fp32"}
    return overrides


class Precompilation:
    """A trainer's warm-up on a two-layer model. If it fails, the timed run only has more to compile."""

    def __init__(self, name, spec, report):
        self.name, self.report = f"{name}.{spec.kind}", report
        self.spec = replace(spec, overrides=spec.overrides | {"model.num_layers": 2})

    def start(self):
        self.trainer = Trainer(self.spec, self.report.log(f"{self.name}.compile"))
        (self.child,) = self.trainer.children

    def finish(self):
        status = self.child.status
        self.trainer.close()
        if status == 0:
            self.report.say(f"Compiled {self.name}.")
        else:
            reason = "it was cut short" if status is None else self.child.last_words()
            self.report.say(f"Did not compile {self.name} ahead: {reason}")


def run_side_by_side(jobs, deadline):
    """Start the jobs in order, one on each free core, and finish each as it ends, or at the deadline."""
    waiting, running = list(jobs), []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < os.cpu_count():
                job = waiting.pop(0)
                job.start()
                running.append(job)
            time.sleep(0.2)
            for job in [job for job in running if job.child.status is not None]:
                running.remove(job)
                job.finish()
    finally:
        for job in running:
            job.finish()


def precompilations(cases, args, report):
    return [
        Precompilation(name, spec, report)
        for name, case in cases.items()
        for kinds in case.groups
        for spec in specs(case, kinds, args.rehearse)
    ]


def measure(name, group, report, deadline):
    with contextlib.ExitStack() as stack:
        trainers = []
        for spec in group:
            num_steps = ROUNDS * STEPS_PER_TURN + PROFILED_STEPS
            trainers.append(stack.enter_context(Trainer(spec, report.log(f"{name}.{spec.kind}"), num_steps, deadline)))
        take_turns(trainers, ROUNDS, STEPS_PER_TURN)
        for trainer in trainers:
            report.timed(name, trainer)
        # Last, since the profiler slows a process from then on, and may fail where training does not.
        for trainer in trainers:
            if trainer.error is None:
                try:
                    turn = trainer.take_turn(PROFILED_STEPS, profile=True)
                    report.profiled(name, trainer.spec.kind, turn.kernels, PROFILED_STEPS)
                except (TrainerError, ConnectionError) as error:
                    report.failed(f"the profile of {name} under {NAMES[trainer.spec.kind]}", error)


def benchmark(cases, args, report, deadline):
    groups = [(name, specs(case, kinds, args.rehearse)) for name, case in cases.items() for kinds in case.groups]
    for number, (name, group) in enumerate(groups):
        left = deadline - time.monotonic()
        if left <= 0:
            report.failed(f"{name} under {' and '.join(NAMES[spec.kind] for spec in group)}", "no time was left")
            continue
        # A hang costs no more than half of what is left, unless little else remains to do.
        allowed = left / 2 if len(groups) - number > 2 and left > args.minutes * 60 / 4 else left
        try:
            measure(name, group, report, time.monotonic() + allowed)
        except Exception as error:  # a mistake in one case's settings must not cost the others their time
            report.failed(name, repr(error))


def child_settings(cache, rehearse):
    settings = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        # Many processes compile at once, and by default each would start a worker for every core.
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, os.cpu_count() // 4)),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "RAYMEGA_TEST_DEVICE": "cpu" if rehearse else "cuda",
    }
    if rehearse:
        # Graphs are traced as for a GPU. Building C++ for them would take long and show little.
        settings["TORCH_COMPILE_OVERRIDE_BACKENDS"] = ">=0:eager"
    return settings


def describe_host(rehearse):
    versions = []
    for package in ("torch", "triton", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if rehearse:
        device = "A rehearsal on the CPU, whose figures mean nothing"
    else:
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    return f"{device}; {os.cpu_count()} cores; {', '.join(versions)}."


def parse_arguments():
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--minutes", type=float, help="the budget (10; 60 for a rehearsal, which may have few cores)")
    parser.add_argument("--no-tests", dest="tests", action="store_false", help="only the benchmark")
    parser.add_argument("--no-benchmark", dest="benchmark", action="store_false", help="only the tests")
    parser.add_argument("--rehearse", action="store_true", help="do it all on the CPU, with tiny models")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.peer is not None:
        print("--peer is ignored: the peer is benchmarks/transformers_peer.py.", file=sys.stderr)
    for case in args.cases:
        if case not in CASES:
            parser.error(f"there is no case {case}; choose from {', '.join(CASES)}")
    if args.minutes is None:
        args.minutes = 60 if args.rehearse else 10
    if not args.minutes >= 1:
        parser.error("--minutes must be at least 1")
    if not (args.tests or args.benchmark):
        parser.error("--no-tests with --no-benchmark leaves nothing to do")
    return args


def main():
    args = parse_arguments()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no CUDA device; `scripts/gpu-check --rehearse` goes through it on the CPU.")
    exit_on_sigterm()
    # Importing torch from a cold disk takes a while, and counts.
    began = time.monotonic() - (time.time() - psutil.Process().create_time())
    budget = args.minutes * 60 - CLOSING_SECONDS
    cases = {name: CASES[name] for name in args.cases or CASES} if args.benchmark else {}
    peak = None if args.rehearse else peak_tflops(torch.device("cuda", 0), "bf16")
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as cache:
        report = Report(Path(os.environ.get("OUT") or REPOSITORY / "gpu-results").resolve(), Path(cache), began, peak)
        report.say(describe_host(args.rehearse))
        os.environ.update(child_settings(Path(cache), args.rehearse))
        prepared_by = began + budget * (PREPARATION_SHARE if cases else 1)
        if args.tests:
            collect_tests(report, prepared_by)
        run_side_by_side(unfinished_tests(report, "tests") + precompilations(cases, args, report), prepared_by)
        # Inductor chose these launch settings by timing on a crowded GPU. Without them it chooses again.
        for choice in Path(cache).rglob("*.best_config"):
            choice.unlink()
        benchmark(cases, args, report, began + budget)
        run_side_by_side(unfinished_tests(report, "tests-left-over"), began + budget)
    sys.exit(0 if report.close() else 1)


if __name__ == "__main__":
    main()
