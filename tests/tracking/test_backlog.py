import pytest

from raymega.tracking import backlog as module
from raymega.tracking.backlog import Backlog


def lines(steps, loss=1.0):
    return [{"step": step, "loss": loss, "time": step} for step in steps]


def drain(backlog):
    values = []
    while batch := backlog.batch():
        values += [(value.step, value.value) for value in batch]
        backlog.sent()
    return values


def test_a_replay_replaces_only_what_has_not_left():
    backlog = Backlog(lambda after: [])
    for record in lines([1, 2]):
        backlog.add(record)
    in_flight = list(backlog.batch())
    backlog.add(*lines([3]))
    backlog.rewind(1)
    for record in lines([2, 3], loss=2.0):
        backlog.add(record)
    assert backlog.batch() == in_flight
    assert drain(backlog) == [(1, 1.0), (2, 1.0), (3, 2.0)]


def test_a_queue_that_overflows_is_read_back_from_the_history(monkeypatch):
    monkeypatch.setattr(module, "MAX_QUEUED_RECORDS", 7)
    history = []
    backlog = Backlog(lambda after: history)
    assert drain(backlog) == []
    for record in lines(range(1, 2501)):
        history.append(record)
        backlog.add(record)
    assert drain(backlog) == [(step, 1.0) for step in range(1, 2501)]


def test_a_history_that_fails_half_way_loses_nothing():
    failures = [OSError("stale file handle")]

    def history(after):
        yield from lines([1, 2, 3])
        if failures:
            raise failures.pop()
        yield from lines([4])

    backlog = Backlog(history)
    backlog.restart({"loss": 1})
    with pytest.raises(OSError, match="stale"):
        backlog.batch()
    assert drain(backlog) == [(2, 1.0), (3, 1.0), (4, 1.0)]
