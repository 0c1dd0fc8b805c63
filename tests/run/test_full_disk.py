"""A disk that really fills, in a mount namespace of the test's own."""

import subprocess
import sys

import pytest

from tests.processes import REPOSITORY, user_environment

SCRIPT = """
import contextlib, os, pathlib, sys
import raymega
from tests.tiny import column, events, tiny_config

corpus, disk = map(pathlib.Path, sys.argv[1:])

class Filler:
    def metrics(self, record):
        if record["step"] == 3:
            with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))

    def event(self, record):
        if record["event"] == "save_failed":
            (disk / "filler").unlink(missing_ok=True)

    def close(self, status):
        pass

config = tiny_config(corpus, "gpt", disk / "run", train__steps=60, run__checkpoint_every=30)
assert raymega.train(config, reporters=[Filler()]).finished
assert column(disk / "run", "step")[:60] == list(range(1, 61))
assert "No space left" in events(disk / "run", "save_failed")[0]["message"]
assert os.listdir(disk / "run/checkpoints") == ["step-000060"]
"""


@pytest.mark.slow
def test_a_run_outlasts_a_full_disk_with_its_whole_record(corpus, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', disk]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a tmpfs in a namespace")
    rendezvous = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment = (
        user_environment(tmp_path / "home") | rendezvous | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    )
    command = [*mounted, sys.executable, "-c", SCRIPT, corpus, disk]
    done = subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
