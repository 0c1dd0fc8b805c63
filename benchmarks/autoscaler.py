"""Jobs sent by `ray job submit` to Ray's autoscaler on this machine: refused, scaled up, stopped and released."""

import argparse
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raymega.launch.ray.local_autoscaler import autoscaling_cluster

REPOSITORY = Path(__file__).resolve().parents[1]
SMALL = ["model.num_layers=2", "model.hidden_size=64", "model.num_heads=4", "run.mlflow=false"]
JOB = ["python", "experiments/bert_large.py", *SMALL]


class Trial:
    def __init__(self, environment: dict[str, str], runs: Path) -> None:
        self.environment, self.runs = environment, runs

    def ray_job(self, *words: str) -> str:
        done = subprocess.run(
            ["ray", "job", *words], env=self.environment, cwd=REPOSITORY, text=True, capture_output=True
        )
        return done.stdout + done.stderr

    def workers(self) -> tuple[int, int]:
        """Count the worker nodes that are up, and those that ever were."""
        request = urllib.request.Request(
            f"{self.environment['RAY_API_SERVER_ADDRESS']}/api/v0/nodes",
            headers={"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            nodes = [node for node in json.load(reply)["data"]["result"]["result"] if not node["is_head_node"]]
        return sum(node["state"] == "ALIVE" for node in nodes), len(nodes)

    def lines(self, name: str) -> list[dict[str, Any]]:
        file = self.runs / "scaled" / f"{name}.jsonl"
        return [json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]]

    def refuse(self, expected: str, *words: str) -> None:
        began, output = time.monotonic(), self.ray_job("submit", *words)
        said = [line for line in output.splitlines() if expected in line]
        assert said and self.workers() == (0, 0), output
        print(f"Refused after {time.monotonic() - began:.0f} s, with no node started: {said[0]}", flush=True)

    def scale(self) -> None:
        began = time.monotonic()
        settings = ["run.dir=scaled", "cluster.workers=[1,8]", "train.steps=1000000", "run.checkpoint_every=0"]
        self.ray_job("submit", "--no-wait", "--submission-id=scaled", "--", *JOB, *settings)
        self.await_("First node", began, lambda: self.workers()[0] > 0)
        self.await_("First step", began, lambda: bool(self.lines("metrics")))
        self.await_(
            "20 steps on 2 workers", began, lambda: sum(x.get("workers") == 2 for x in self.lines("metrics")) > 19
        )
        print(f"Worker nodes: {self.workers()[0]}")

    def stop(self) -> None:
        began = time.monotonic()
        self.ray_job("stop", "scaled")
        end, last = self.lines("events")[-1], self.lines("metrics")[-1]["step"]
        assert (end.get("status"), end["step"]) == ("interrupted", last), end
        assert (self.runs / f"scaled/checkpoints/step-{last:06d}/manifest.json").exists()
        print(f"`ray job stop` took {time.monotonic() - began:.0f} s, and saved the last step, {last}")
        self.await_("All nodes released", time.monotonic(), lambda: self.workers()[0] == 0)

    def finish(self) -> None:
        """The stopped run again, from no nodes to its end."""
        began, goal = time.monotonic(), self.lines("metrics")[-1]["step"] + 5
        settings = ["run.dir=scaled", "cluster.workers=1", "train.steps=1000000", f"run.stop_at_step={goal}"]
        output = self.ray_job("submit", "--", *JOB, *settings)
        assert "succeeded" in output and self.lines("events")[-1]["step"] == goal, output
        print(f"Resumed on a new node, and succeeded after {time.monotonic() - began:.0f} s")
        self.await_("All nodes released", time.monotonic(), lambda: self.workers()[0] == 0)

    def await_(self, what: str, since: float, condition: Callable[[], bool]) -> None:
        while not condition():
            assert time.monotonic() - since < 300, f"{what}: never\n{self.ray_job('logs', 'scaled')[-2000:]}"
            time.sleep(1)
        print(f"{what}: after {time.monotonic() - since:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", type=int, choices=[1, 2], default=2, help="of Ray's autoscaler")
    parser.add_argument("--refusals", action="store_true", help="show only these")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as runs,
        patch.dict(os.environ, RAYMEGA_RUNS=runs),
        autoscaling_cluster(REPOSITORY / "cluster/local.yaml", REPOSITORY, args.version) as environment,
    ):
        trial = Trial(environment, Path(runs))
        trial.refuse("never fit", "--", *JOB, "cluster.workers=3")
        unset = "--runtime-env-json=" + json.dumps({"env_vars": {"RAYMEGA_RUNS": ""}})
        trial.refuse("would vanish", "--working-dir=experiments", unset, "--", "python", "bert_large.py", *SMALL)
        if not args.refusals:
            trial.scale()
            trial.stop()
            trial.finish()


if __name__ == "__main__":
    main()
