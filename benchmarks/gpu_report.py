"""What `gpu_check.py` finds, written to the terminal and to files as soon as it is known."""

import json
import statistics
import time
from collections import Counter

from trainers import speed_ratio

UNDROPPED = "raymega-undropped"  # the same attention kernel with no dropout
NAMES = {"raymega": "raymega", "tuned": "transformers", UNDROPPED: "raymega with no attention dropout"}
_KERNELS_SHOWN = 6  # results.jsonl has more
_ERROR_LINES = 8  # of each process's failed tests
_FINE = ("passed", "skipped", "xfail", "xpass")


class Report:
    """Writes report.txt, results.jsonl, summary.md and logs.txt, in place of those of an earlier check."""

    def __init__(self, folder, scratch, began, peak_tflops):
        self.folder, self.began, self.peak_tflops = folder, began, peak_tflops
        self.tests, self.failures = {}, []
        self._turns = {}  # by case, then by kind of trainer
        self._scratch = scratch
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("report.txt", "results.jsonl", "summary.md", "logs.txt"):
            (folder / name).write_text("")

    def log(self, name):
        """Return where a process may write. All such files end up in logs.txt, so that there are few to fetch."""
        return self._scratch / f"{name}.log"

    def say(self, text):
        line = f"[{time.monotonic() - self.began:3.0f} s] {text}"
        print(line, flush=True)
        self._append("report.txt", line)

    def failed(self, what, reason):
        self.failures.append(f"{what}: {reason}")
        self.say(f"FAILED {what}: {reason}")
        self._save({"failed": what, "reason": str(reason)})

    def tested(self, outcomes, log):
        self.tests.update(outcomes)
        self.say(f"Tests in {log.stem}: {_count(outcomes)}.")
        if errors := [line[:200] for line in log.read_text(errors="replace").splitlines() if line.startswith("E  ")]:
            self.say("\n".join(errors[:_ERROR_LINES]))
        self._save({"tests": outcomes})

    def timed(self, case, trainer):
        kind = trainer.spec.kind
        if trainer.error is not None:
            self.failed(f"{case} under {NAMES[kind]}", trainer.error)
            return
        self._turns.setdefault(case, {})[kind] = trainer.turns
        figures = self._figures(trainer.turns)
        text = "{} ms a step, {} tokens/s, {} TFLOP/s, MFU {}, {} GiB".format(*_cells(figures))
        self.say(f"{case} under {NAMES[kind]}: {text}.")
        # A kernel that fails its self-check is replaced, and a time means little without knowing which ran.
        kernels = None
        for event in trainer.record("events"):
            if event["event"] == "start" and event.get("kernels"):
                kernels = event["kernels"]
                self.say(f"  kernels: {kernels}")
            if event.get("level") == "warning":
                self.say(f"  warning: {event['message']}")
        rounds = [turn.seconds for turn in trainer.turns]
        self._save({"case": case, "trainer": NAMES[kind], **figures, "round_seconds": rounds, "kernels": kernels})

    def profiled(self, case, kind, kernels, num_steps):
        lines = [f"Top kernels of {case} under {NAMES[kind]} (share, ms and calls a step):"]
        for kernel in kernels[:_KERNELS_SHOWN]:
            milliseconds, calls = 1000 * kernel["seconds"] / num_steps, kernel["calls"] / num_steps
            lines.append(f"  {kernel['share']:4.0%} {milliseconds:7.2f} {calls:5.0f}  {kernel['name'][:80]}")
        self.say("\n".join(lines))
        self._save({"case": case, "trainer": NAMES[kind], "profiled_steps": num_steps, "top_kernels": kernels})

    def close(self):
        """Print the summary, and return whether everything ran and passed."""
        self.say(f"Done; the results and logs are in {self.folder}.\n\n{self._summary()}")
        return not self.failures and all(outcome in _FINE for outcome in self.tests.values())

    def _figures(self, turns):
        tflops = statistics.median(turn.flops / turn.seconds for turn in turns) / 1e12
        return {
            "step_seconds": statistics.median(turn.seconds for turn in turns),
            "tokens_per_second": statistics.median(turn.tokens / turn.seconds for turn in turns),
            "tflops": tflops,
            "mfu": tflops / self.peak_tflops if self.peak_tflops else None,
            "peak_memory_bytes": turns[-1].peak_memory_bytes,
        }

    def _summary(self):
        lines = []
        if self._turns:
            lines += ["| Case | Trainer | Step, ms | Tokens/s | TFLOP/s | MFU | Peak, GiB | Over the peer (range) |"]
            lines += ["|---" * 8 + "|"]
        for case, trainers in self._turns.items():
            for kind, turns in trainers.items():
                over = ""
                if kind == "raymega" and "tuned" in trainers:
                    over = "{:.2f}x ({:.2f} to {:.2f})".format(*speed_ratio(turns, trainers["tuned"]))
                lines.append(f"| {' | '.join([case, NAMES[kind], *_cells(self._figures(turns)), over])} |")
        for trainers in self._turns.values():
            if "raymega" in trainers and UNDROPPED in trainers:
                costs = [1 - 1 / ratio for ratio in speed_ratio(trainers[UNDROPPED], trainers["raymega"])]
                lines += ["", "Keyed dropout is {:.1%} ({:.1%} to {:.1%}) of a step.".format(*costs)]
        if self.tests:
            lines += ["", f"Tests: {_count(self.tests)}."]
        lines += [f"- {outcome}: {test}" for test, outcome in self.tests.items() if outcome not in _FINE]
        if self.failures:
            lines += ["", "Failures:", *(f"- {failure}" for failure in self.failures)]
        return "\n".join(lines).strip()

    def _save(self, result):
        self._append("results.jsonl", json.dumps(result))
        (self.folder / "summary.md").write_text(self._summary() + "\n")
        logs = [f"==== {log.stem}\n{log.read_text(errors='replace')}" for log in sorted(self._scratch.glob("*.log"))]
        (self.folder / "logs.txt").write_text("\n".join(logs))

    def _append(self, name, line):
        with (self.folder / name).open("a") as file:
            print(line, file=file)


def _cells(figures):
    return [
        f"{1000 * figures['step_seconds']:.1f}",
        f"{figures['tokens_per_second']:,.0f}",
        f"{figures['tflops']:.0f}",
        "-" if figures["mfu"] is None else f"{figures['mfu']:.1%}",
        f"{figures['peak_memory_bytes'] / 2**30:.1f}",
    ]


def _count(outcomes):
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).items()) or "none finished"
