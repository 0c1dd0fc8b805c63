import http.server
import json
import os
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest

from raymega.launch.ray.session import ray_session
from tests.processes import REPOSITORY, Watched, assert_private_settings, user_environment, wait_until

# The driver pauses, so that the test can look at Ray while all of it is up.
PRELUDE = """
import json, os, signal, sys, time
from pathlib import Path
from raymega.errors import UserError
from raymega.launch.ray.session import ray_session

def pause():
    Path("paused").touch()
    while not Path("go").exists():
        time.sleep(0.05)

def remotely(function):
    import ray
    return ray.get(ray.remote(max_retries=0)(function).remote())

def start_busy_actor():
    import ray

    @ray.remote
    class Busy:
        def ready(self):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

        def work(self):
            time.sleep(600)

    actor = Busy.remote()
    ray.get(actor.ready.remote())
    return actor, actor.work.remote()
"""


@pytest.fixture
def driver(tmp_path):
    def start(script, **settings):
        (tmp_path / "driver.py").write_text(PRELUDE + script)
        environment = user_environment(tmp_path / "home") | settings
        return Watched([sys.executable, "driver.py"], cwd=tmp_path, env=environment)

    return start


def until_paused(run, folder):
    assert run.wait(until=(folder / "paused").exists) is None, run.output


def test_embedded_ray_is_private_silent_and_gone(driver, tmp_path):
    script = """
assert "ray" not in sys.modules
import ray  # too early, as a user's script might
before = dict(os.environ)
with ray_session(min_cpus=300) as session:
    with ray_session() as nested:
        assert session.embedded and nested.embedded
    assert ray.cluster_resources()["CPU"] == 300
    Path("worker.json").write_text(json.dumps(remotely(lambda: dict(os.environ))))
    remotely(lambda: print("noise"))
    try:
        remotely(lambda: os._exit(1))
    except ray.exceptions.WorkerCrashedError:
        pass
    busy = start_busy_actor()
    pause()
    token = os.environ["RAY_AUTH_TOKEN"]
assert not ray.is_initialized()
assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

with ray_session():
    import ray.data
    assert ray.data.range(4, override_num_blocks=1).map(lambda row: row).count() == 4
    assert remotely(lambda: os.environ["RAY_AUTH_TOKEN"]) != token
"""
    with driver(script) as run:
        until_paused(run, tmp_path)
        first_folder = run.ray_folder
        (tmp_path / "go").touch()
        assert (run.wait(), run.output) == (0, "")
        run.assert_private()
        run.assert_gone()
    worker = json.loads((tmp_path / "worker.json").read_text())
    assert_private_settings(worker)
    assert worker["HOME"] == str(tmp_path / "home")
    assert not list((tmp_path / "home").iterdir())
    assert not first_folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_nothing_outlives_a_killed_driver(driver, tmp_path, number, status):
    with driver("with ray_session():\n    busy = start_busy_actor()\n    pause()") as run:
        until_paused(run, tmp_path)
        os.killpg(run.process.pid, number)
        assert (run.wait(), run.output) == (status, "")
        if number == signal.SIGKILL:
            wait_until(lambda: not run.survivors())
        run.assert_gone()


def test_ray_survives_signals_to_the_group_that_the_driver_handles(driver, tmp_path):
    script = """
seen = set()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: seen.add(number))
try:
    with ray_session():
        import ray
        actor, work = start_busy_actor()
        pause()
        assert len(seen) == 2
        assert remotely(lambda: 7) == 7
        assert not ray.wait([work], timeout=1)[0]
        raise UserError("this keeps no logs")
except UserError:
    pass
"""
    with driver(script) as run:
        until_paused(run, tmp_path)
        os.killpg(run.process.pid, signal.SIGINT)
        os.killpg(run.process.pid, signal.SIGTERM)
        (tmp_path / "go").touch()
        assert (run.wait(), run.output) == (0, "")
        run.assert_gone()


def test_an_unexpected_failure_keeps_the_logs_alone(driver, tmp_path):
    scratch = tmp_path / ("too long for a socket's path " * 3)
    scratch.mkdir()
    with driver("with ray_session():\n    1 / 0", TMPDIR=str(scratch)) as run:
        assert run.wait() == 1
        run.assert_gone()
        (logs,) = scratch.iterdir()
        assert f"logs are kept in {logs}" in run.output
        assert (logs / "raylet.out").exists()


@pytest.mark.slow
def test_joining_a_private_cluster_of_two_nodes(tmp_path):
    shutil.copytree(REPOSITORY / "raymega", tmp_path / "elsewhere" / "raymega")
    script = """
import ray
from ray.cluster_utils import Cluster
from raymega.launch.ray.isolation import isolated_ray

with isolated_ray():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0}, shutdown_at_exit=False)
    cluster.add_node(num_cpus=1)
    os.environ["RAY_ADDRESS"] = cluster.address
    for _ in range(2):  # leaving must not end the cluster
        with ray_session() as session, ray_session() as nested:
            assert not session.embedded and not nested.embedded
            assert len(ray.nodes()) == 2
            assert "elsewhere" in remotely(lambda: __import__("raymega").__file__)
            pause()
"""
    (tmp_path / "main.py").write_text("import sys\nsys.path.insert(0, 'elsewhere')\n" + PRELUDE + script)
    with Watched([sys.executable, "main.py"], cwd=tmp_path, env=user_environment(tmp_path / "home")) as run:
        until_paused(run, tmp_path)
        (tmp_path / "go").touch()
        assert run.wait() == 0, run.output
        run.assert_private()
        run.assert_gone()


def test_ray_s_logging_is_not_patched_on_a_user_s_cluster(driver):
    script = """
import logging
import ray, ray.data
from ray._private import log, worker
from raymega.launch.ray.isolation import isolated_ray
from ray.cluster_utils import Cluster

loggers = [logging.getLogger(name) for name in ("ray", "ray.data")]

def logging_code():
    handlers = [(handler, type(handler).emit, list(handler.filters)) for each in loggers for handler in each.handlers]
    return dict(vars(log.PlainRayHandler)), worker.print_to_stdstream, handlers

def levels():
    return [logger.level for logger in loggers]

stock_print = worker.print_to_stdstream
with isolated_ray():  # stands in for the user's cluster, and keeps it on loopback
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0}, shutdown_at_exit=False)
    worker.print_to_stdstream = stock_print
    code, own_levels = logging_code(), levels()

    os.environ["RAY_ADDRESS"] = cluster.address
    with ray_session():
        assert logging_code() == code
        for logger in loggers:
            logger.warning("hidden")
    assert (logging_code(), levels()) == (code, own_levels)

    ray.init(address=cluster.address)
    with ray_session():
        assert (logging_code(), levels()) == (code, own_levels)
        for logger in loggers:
            logger.warning(f"shown by {logger.name}.")
    ray.shutdown()
"""
    with driver(script) as run:
        assert run.wait() == 0, run.output
        assert "hidden" not in run.output
        assert "shown by ray." in run.output and "shown by ray.data." in run.output


@pytest.fixture
def web_port():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_bad_address_is_the_users_mistake(driver, web_port):
    script = """
for address in os.environ["ADDRESSES"].split():
    os.environ["RAY_ADDRESS"] = address
    try:
        with ray_session():
            pass
    except UserError as error:
        print(error)
"""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        reasons = {
            f"127.0.0.1:{closed.getsockname()[1]}": "refused",
            f"127.0.0.1:{web_port}": "another kind of server",
            f"http://127.0.0.1:{web_port}": "is a URL",
            "127.0.0.1": "not HOST:PORT",
        }
        with driver(script, ADDRESSES=" ".join(reasons)) as run:
            assert run.wait() == 0, run.output
            for line, (address, reason) in zip(run.output.splitlines(), reasons.items(), strict=True):
                assert f"RAY_ADDRESS={address} " in line
                assert reason in line


def test_the_suites_ray_is_shared_in_this_process_only(ray_cluster):
    import ray

    with ray_session() as session:
        assert session == ray_cluster
    script = PRELUDE + "with ray_session() as session:\n    assert session.embedded"
    with Watched([sys.executable, "-c", script], cwd=REPOSITORY) as run:
        assert run.wait() == 0, run.output
        assert run.ray_folder != Path(os.environ["RAY_TMPDIR"])
        run.assert_gone()
    assert ray.get(ray.put(7)) == 7
