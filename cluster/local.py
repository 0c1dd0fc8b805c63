"""Run a command, or a shell, beside the autoscaling cluster of local.yaml. The cluster ends when that does.

python cluster/local.py ray job submit -- python experiments/bert_large.py
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

from raymega.cli.exits import exit_status
from raymega.errors import UserError
from raymega.launch.ray.local_autoscaler import autoscaling_cluster

HERE = Path(__file__).resolve().parent


def run(command: list[str]) -> int:
    with autoscaling_cluster(HERE / "local.yaml", HERE.parent) as environment:
        print(f"The cluster is up. Its dashboard is at {environment['RAY_API_SERVER_ADDRESS']}", flush=True)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # Ctrl-C is for the command
        try:
            return subprocess.call(command, env=environment)
        except OSError as error:
            raise UserError(f"{command[0]} cannot be run: {error.strerror}") from None


if __name__ == "__main__":
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(__doc__)
    else:
        with exit_status():
            sys.exit(run(sys.argv[1:] or [os.environ.get("SHELL", "sh")]))
