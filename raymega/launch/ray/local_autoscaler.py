"""Ray's own autoscaler and job server, with processes of this machine for nodes. As isolated as the embedded Ray."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from raymega.config.locate import RUNS_VARIABLE
from raymega.errors import TrainingError
from raymega.launch.ray.isolation import PRIVACY_SETTINGS
from raymega.launch.ray.reaper import reaper

_HEAD_SETTINGS = {
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_JOB_STOP_WAIT_TIME_S": "120",
    "RAY_process_group_cleanup_enabled": "0",  # workers stay in the reaper's process group
    "RAY_worker_niceness": "0",
}
_OBJECT_STORE_BYTES = 100 * 2**20


@contextmanager
def autoscaling_cluster(config: Path, jobs_folder: Path, version: int = 2) -> Iterator[dict[str, str]]:
    """Start a head whose jobs run in `jobs_folder`, and yield the environment for a command that is to use it."""
    folder = Path(tempfile.mkdtemp(prefix="raymega-", dir="/tmp"))  # short, since it holds sockets
    port, dashboard, agent = _free_ports(3)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    client = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | PRIVACY_SETTINGS
    client |= {
        "PATH": path,
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with reaper(folder) as group:
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--num-cpus=0", "--num-gpus=0"]
        command += [f"--port={port}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        command += ["--dashboard-host=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        command += [
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            f"--autoscaling-config={_config_for_port(config, folder, port)}",
        ]
        environment = client | _head_environment(folder, jobs_folder, version)
        with (folder / "start.log").open("w") as log:  # not a pipe, which the servers would hold open
            status = subprocess.call(
                command, cwd=jobs_folder, env=environment, stdout=log, stderr=log, process_group=group
            )
        if status:
            raise TrainingError(f"the head did not start:\n{(folder / 'start.log').read_text()}")
        yield client | {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}


def _config_for_port(config: Path, folder: Path, port: int) -> Path:
    """Return a copy of the config whose nodes join this head, and not one on Ray's usual port."""
    settings = yaml.safe_load(config.read_text())
    settings["provider"]["gcs_address"] = f"127.0.0.1:{port}"
    (folder / config.name).write_text(yaml.safe_dump(settings))
    return folder / config.name


def _head_environment(folder: Path, jobs_folder: Path, version: int) -> dict[str, str]:
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    # Unless its home holds this file, the dashboard asks three clouds' metadata servers where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return _HEAD_SETTINGS | {
        "HOME": str(folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        RUNS_VARIABLE: os.environ.get(RUNS_VARIABLE, str(jobs_folder)),
        "RAY_enable_autoscaler_v2": str(int(version == 2)),
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
