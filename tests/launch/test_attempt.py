"""Attributing a failure, given what the hosts say in the orders that NCCL can produce."""

import signal
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from raymega.job.messages import Output
from raymega.launch import protocol
from raymega.launch.driver.clock import AwakeClock

Attempt = pytest.importorskip("raymega.launch.driver.attempt").Attempt  # it imports Ray

HALTED = protocol.Exited(-signal.SIGKILL, True, "")
KILLED = protocol.Exited(-signal.SIGKILL, False, "")
ABORTED = protocol.Exited(-signal.SIGABRT, False, "")
NOT_CONNECTED = protocol.Failed("the ranks could not connect", "", "setup")


@pytest.mark.parametrize(
    ("said", "lost", "kind", "start"),
    [
        ([("a", ABORTED), ("b", KILLED)], {}, "killed", "Rank 1 "),
        ([("a", ABORTED)], {"b": "its node died"}, "lost", "Rank 1 "),
        ([("b", ABORTED), ("a", HALTED)], {}, "killed", "Rank 1 "),
        ([("a", NOT_CONNECTED), ("b", KILLED), ("a", HALTED)], {}, "killed", "Rank 1 "),
        ([("a", NOT_CONNECTED), ("b", HALTED), ("a", HALTED)], {}, "setup", "Rank 0 "),
    ],
)
def test_a_death_outranks_what_it_does_to_the_survivors(said, lost, kind, start):
    run, host = MagicMock(), protocol.Hello("node", "127.0.0.1", 1, 1, None)
    crew = SimpleNamespace(hosts={"a": host, "b": host}, lost=lost, busy=set(), order=lambda *_: None)
    crew.clock, crew.node_of, crew.device_of = AwakeClock(), str, str

    def poll():
        crew.busy.clear()
        return [(name, run.next_start().token, body) for name, body in said]

    crew.poll = poll
    fault = Attempt(run, crew, ["a", "b"]).follow(lambda: False)
    assert fault.kind == kind and fault.message.startswith(start)


def test_a_rank_that_only_prints_has_hung():
    run, seconds = MagicMock(), iter(range(1000))
    run.job.config.cluster.hang_seconds = 10
    crew = MagicMock(hosts={"a": protocol.Hello("node", "127.0.0.1", 1, 1, None)}, lost={}, busy=set())
    crew.poll = lambda: crew.busy.clear() or [("a", run.next_start().token, Output(0, b"retrying\n"))]
    crew.clock.now = lambda: next(seconds)
    assert Attempt(run, crew, ["a"]).follow(lambda: False).kind == "hang"
