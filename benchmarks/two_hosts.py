"""Train on two hosts that share only an S3 server, cut the link between them, and restore it.

    sudo .venv/bin/python benchmarks/two_hosts.py

Needs Linux, root, ip, ss, unshare, nsenter and the test extras. Each host has its own network, with no route out,
and its own file system for caches, logs and scratch. Everything ends with this script's process namespace.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raymega.config.load import dump_yaml
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare
from raymega.storage.paths import StoragePath, storage_path
from raymega.tracking.journal import read_records

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
RUN = storage_path("s3://bench/run")
CONTAINED = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
RAY = [
    sys.executable,
    "-m",
    "ray.scripts.scripts",
    "start",
    "--block",
    "--num-cpus=1",
    "--object-store-memory=100000000",
]
TRAIN = [sys.executable, "-m", "raymega", "train", "job.yaml"]
CONFIG = {
    "task": {"kind": "gpt"},
    "model": {"num_layers": 2, "hidden_size": 64, "num_heads": 4, "dropout": 0.1},
    "data": {"paths": "s3://bench/text", "seq_len": 64},
    "optim": {"lr": 1e-5, "warmup_steps": 2},  # at a large rate, rounding differences grow from step to step
    "train": {"steps": 100_000, "global_batch": 8, "precision": "fp64"},
    "cluster": {"workers": [1, 2], "threads_per_worker": 1, "grow_seconds": 2},
    "run": {"dir": str(RUN), "checkpoint_every": 20, "eval_every": 0, "log_every": 200, "mlflow": False},
}


def main() -> None:
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory(prefix="rm-") as home:
            command = [*CONTAINED, "--net", sys.executable, os.path.abspath(__file__), home]
            sys.exit(subprocess.call(command, env=environment(home)))
    home = sys.argv[1]
    other = make_hosts(home)
    serve_shards()
    start(*RAY, "--head", f"--node-ip-address={HEAD}", "--port=6379", "--include-dashboard=false")
    wait_for("the head", lambda: b":6379 " in subprocess.check_output(["ss", "-ltn"]), seconds=45)
    cut_at = train_through_a_cut(other)
    report(cut_at)


def environment(home: str) -> dict[str, str]:
    """None of the caller's credentials, proxies or clusters get in."""
    kept = {name: os.environ[name] for name in ("PATH", "LANG", "PYTHONPATH") if name in os.environ}
    return kept | {
        **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), home),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
        "PYTHONUNBUFFERED": "1",
    }


def make_hosts(home: str) -> list[str]:
    """Make this process the head's host, and return the prefix that runs a command on the other."""
    holder = start("unshare", "--net", "--mount", "sleep", "infinity")
    wait_for("the other host", lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
    other = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
    shell([], f"ip link add wire type veth peer name wire netns {holder.pid}")
    for host, address in (([], HEAD), (other, OTHER)):
        shell(host, f"ip link set lo up; ip address add {address}/24 dev wire; ip link set wire up")
        # Without that file, Ray asks metadata servers which cloud it is on.
        shell(host, "mount -t tmpfs none /dev/shm; mount -t tmpfs none ~; echo {} > ~/ray_bootstrap_config.yaml")
    os.chdir(home)
    return other


def serve_shards() -> None:
    import boto3

    start(sys.executable, "-m", "moto.server", "-H", HEAD, "-p", "9000", stderr=subprocess.DEVNULL)
    Path("data").mkdir()
    Path("text.txt").write_text(Path(os.__file__).read_text() + Path(subprocess.__file__).read_text())
    prepare(PrepareOptions(inputs=("text.txt",), out="data/text", train_tokenizer="bpe", vocab_size=400))
    wait_for("the S3 server", lambda: b":9000 " in subprocess.check_output(["ss", "-ltn"]))
    boto3.client("s3").create_bucket(Bucket="bench")
    for file in filter(Path.is_file, Path("data").rglob("*")):
        storage_path(f"s3://bench/{file.relative_to('data')}").write(file.read_bytes())
    Path("job.yaml").write_text(dump_yaml(CONFIG))


def train_through_a_cut(other: list[str]) -> float:
    join = [*other, *CONTAINED, *RAY, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"]
    node = start(*join)
    driver = subprocess.Popen(TRAIN, env=os.environ | {"RAY_ADDRESS": f"{HEAD}:6379"})

    def saved_on(workers: int, since: float) -> bool:
        if driver.poll() is not None:
            sys.exit("The run ended early.")
        size = None
        for event in records(RUN, "events"):
            size = event["workers"] if event["event"] == "start" and event["time"] > since else size
            if event["event"] == "checkpoint" and size == workers:
                return True
        return False

    def regrown() -> bool:
        nonlocal node
        if node.poll() is not None:  # a node that the head has declared dead exits
            print("Restarting Ray on the other host.")
            node = start(*join)
        return saved_on(2, restored_at)

    wait_for("two workers", lambda: saved_on(2, 0))
    shell(other, "ip link set wire down")
    cut_at = time.time()
    print("Cut the link.")
    wait_for("one worker", lambda: saved_on(1, cut_at))
    shell(other, "ip link set wire up")
    restored_at = time.time()
    print("Restored the link.")
    wait_for("two workers again", regrown)
    driver.send_signal(signal.SIGTERM)
    driver.wait()
    node.kill()
    return cut_at


def report(cut_at: float) -> None:
    steps = [record for record in records(RUN, "metrics") if "loss" in record]
    resumed_at = next(e["time"] for e in records(RUN, "events") if e["event"] == "start" and e["time"] > cut_at)
    print(f"From the cut to the next step: {min(s['time'] for s in steps if s['time'] > resumed_at) - cut_at:.1f} s")
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    overrides = ["run.dir=alone", "run.checkpoint_every=0", f"run.stop_at_step={len(steps)}"]
    subprocess.run([*TRAIN, *overrides], env=os.environ | alone, stdout=subprocess.DEVNULL, check=True)
    expected = [record["loss"] for record in records(storage_path("alone"), "metrics") if "loss" in record]
    worst = max(abs(step["loss"] - loss) for step, loss in zip(steps, expected, strict=True))
    print(f"Worst difference from one process, over {len(steps)} steps: {worst:.1e}")
    sys.exit(0 if worst <= 1e-9 else 1)


def records(run: StoragePath, name: str) -> list[Any]:
    return list(read_records(run / f"{name}.jsonl"))


def start(*command: str, stderr: int | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)


def shell(host: list[str], script: str) -> None:
    subprocess.run([*host, "sh", "-ec", script], check=True)


def wait_for(what: str, condition: Callable[[], bool], seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.5)


if __name__ == "__main__":
    main()
