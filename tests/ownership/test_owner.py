"""One driver owns a run folder, and one that has lost it changes nothing."""

import fcntl
import os
import shutil
import socket
import subprocess
import threading
from dataclasses import replace

import pytest

import raymega
from raymega.checkpoint.store import Store
from raymega.errors import CheckpointError, LostFolder
from raymega.job.messages import Metrics
from raymega.launch.driver.open_run import open_run
from raymega.ownership import owner
from raymega.ownership.owner import Owner
from raymega.run.folder import read_info
from raymega.storage.paths import storage_path
from raymega.tracking import status_file
from tests.driving import LOADED, line, train_to, write_part
from tests.ranks import on_ranks, train_on_ranks
from tests.tiny import column, tiny_config, tiny_job


@pytest.fixture
def frozen(monkeypatch):
    """A driver renews nothing, as if it were frozen between the test's calls."""
    monkeypatch.setattr(owner, "RENEW_SECONDS", threading.TIMEOUT_MAX)
    monkeypatch.setattr(owner, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(status_file, "BEAT_SECONDS", threading.TIMEOUT_MAX)


@pytest.fixture
def nolock(monkeypatch):
    """Each driver is on another host, and locking succeeds on each alone."""
    hosts = iter(range(1000))
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{next(hosts)}")


@pytest.fixture(params=["bucket", "nfs"])
def folder(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("bucket") / "run"
    request.getfixturevalue("nolock")
    return storage_path(tmp_path / "run")


def contents(folder):
    found = {}
    for entry in folder.entries():
        inner = folder / entry.name
        found |= contents(inner) if entry.size is None else {str(inner): inner.read()}
    return found


def test_a_live_driver_refuses_a_second(folder, monkeypatch):
    monkeypatch.setattr(owner, "RENEW_SECONDS", 0.1)
    first = Owner(folder)
    with pytest.raises(CheckpointError, match=f"in use by another driver .process {os.getpid()}"):
        Owner(folder)
    first.claim.prove()
    first.release()
    Owner(folder).release()


def _take_and_die(folder):
    Owner(storage_path(folder))


def test_a_dead_driver_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    on_ranks(1, _take_and_die, tmp_path)
    monkeypatch.setattr(owner.time, "sleep", lambda seconds: pytest.fail("it waited"))
    Owner(storage_path(tmp_path)).release()


@pytest.mark.parametrize("wakes_to", ["loaded ranks", "a restart", "its own failed save", "a step and a save"])
def test_a_replaced_driver_stops_and_changes_nothing(corpus, folder, frozen, wakes_to):
    job = tiny_job(corpus, run_dir=folder, train__steps=200, run__dllogger="dllogger.json")
    with pytest.raises(LostFolder, match="taken it over"), open_run(job, quiet=True) as old:
        train_to(old, 20)
        start = old.next_start()
        part = write_part(old, start, 100)
        with open_run(job, quiet=True) as new:
            train_to(new, 100)
        left = contents(folder)
        if wakes_to == "loaded ranks":
            old.handle(LOADED)
        elif wakes_to == "a restart":
            old.next_start()
        elif wakes_to == "its own failed save":
            old.handle(replace(part, error="the disk is full"))
            old.next_start()
        else:
            old.handle(Metrics(line(21)))
            old.handle(part)
    assert contents(folder) == left
    assert Store(folder).steps() == [20, 100]


def test_a_failed_save_takes_only_its_own_files(bucket):
    store = Store(bucket)
    theirs = [store.folder(100) / "manifest.json", store.rank_file(100, "b" * 8, 0)]
    for file in (*theirs, store.rank_file(100, "a" * 8, 0)):
        file.write(b"x")
    store.discard(100, "a" * 8)
    assert list(contents(store.root)) == list(map(str, theirs))


def test_a_store_without_conditional_writes_still_works(bucket, server):
    server.refuses_conditions = True
    try:
        taken = Owner(bucket / "run")
        (taken.folder / "file").write(b"text")
        assert (bucket / "run/file").read() == b"text"
        (taken.folder / "file").delete()
        taken.release()
    finally:
        server.refuses_conditions = False
    assert (bucket / "run/file").stat() is None


@pytest.mark.parametrize("how", ["deleted", "moved"])
@pytest.mark.parametrize("reused", [False, True])
def test_a_driver_whose_folder_has_gone_stops(corpus, tmp_path, frozen, how, reused):
    job = tiny_job(corpus, run_dir=tmp_path / "run")
    with pytest.raises(LostFolder, match="moved or deleted"), open_run(job, quiet=True) as first:
        start = train_to(first, 2)
        shutil.rmtree(tmp_path / "run") if how == "deleted" else os.rename(tmp_path / "run", tmp_path / "moved")
        if reused:
            with open_run(job, quiet=True) as second:
                train_to(second, 1)
        left = contents(storage_path(tmp_path))
        with pytest.raises(LostFolder):
            Store(start.claim.folder).rank_file(3, start.token, 0).write(b"a rank's")
        first.handle(Metrics(line(3)))
    assert contents(storage_path(tmp_path)) == left
    assert (tmp_path / "run").exists() == reused


@pytest.mark.parametrize("has_home", [True, False], ids=["new", "version 1"])
def test_a_copy_is_another_run_and_a_moved_folder_the_same(corpus, tmp_path, has_home):
    def identity_after_running(name):
        if not has_home:
            (tmp_path / name / "home.json").unlink(missing_ok=True)
        with open_run(tiny_job(corpus, run_dir=tmp_path / name), quiet=True):
            return read_info(storage_path(tmp_path / name)).identity

    original = identity_after_running("run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    copy = identity_after_running("copy")
    assert original != copy == identity_after_running("copy")
    os.rename(tmp_path / "run", tmp_path / "moved")
    assert identity_after_running("moved") == original


def test_the_config_of_a_moved_run_continues_it(corpus, tmp_path):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "run", train__steps=4, run__stop_at_step=2))
    os.rename(tmp_path / "run", tmp_path / "moved")
    file = tmp_path / "moved/config.yaml"
    assert raymega.load_config(file, ["run.dir=elsewhere"]).run.dir == "elsewhere"
    train_on_ranks(1, str(file), overrides=["run.stop_at_step=null"])
    assert len(column(tmp_path / "moved")) == 4
    assert not (tmp_path / "run").exists()
    file.write_text(file.read_text().replace(str(tmp_path / "moved"), "edited"))
    assert raymega.load_config(file).run.dir == "edited"


def test_an_older_run_follows_its_folder_unless_its_config_was_edited(corpus, tmp_path):
    with open_run(tiny_job(corpus, run_dir=tmp_path / "run"), quiet=True) as run:
        train_to(run, 2)
    (tmp_path / "run/home.json").unlink()
    os.rename(tmp_path / "run", tmp_path / "moved")
    file = tmp_path / "moved/config.yaml"
    assert raymega.load_config(file).run.dir == str(tmp_path / "moved")
    file.write_text(file.read_text().replace(str(tmp_path / "run"), "edited"))
    assert raymega.load_config(file).run.dir == "edited"


def test_a_renewal_during_a_proof_loses_nothing(bucket, server, frozen):
    taken, sizes = Owner(bucket / "run"), set()

    def renew_before_each_read(method, path):
        if method == "GET" and path.endswith(".lease"):
            server.fault = lambda method, path: None
            taken._holder["pid"] *= 10  # as the time's digits do, this makes the text longer
            server.client.put_object(Bucket=bucket.name, Key="run/.lease", Body=taken._lease(released=False))
            sizes.add(len(taken._lease(released=False)))
            server.fault = renew_before_each_read

    server.fault = renew_before_each_read
    for _ in range(3):
        taken.claim.prove()
    assert len(sizes) == 1


def test_clearing_empty_folders_and_stray_files_stop_nobody(tmp_path):
    (tmp_path / ".owner").mkdir()
    (tmp_path / ".owner/.DS_Store").touch()
    taken = Owner(storage_path(tmp_path))
    subprocess.run(["find", tmp_path, "-type", "d", "-empty", "-delete"], check=True)
    taken.claim.prove()
    taken.release()
    assert not (tmp_path / ".owner").exists()


def test_a_bucket_that_allows_no_deletes_still_resumes(corpus, bucket, server):
    with open_run(tiny_job(corpus, run_dir=bucket / "run"), quiet=True) as run:
        write_part(run, train_to(run, 2), 3)
        server.fault = lambda method, path: "403 Forbidden" if method == "DELETE" else None
        train_to(run, 4)
    assert Store(bucket / "run").steps() == [2, 4]


def test_a_copy_by_hard_links_has_a_record_of_its_own(corpus, tmp_path):
    def train(name, last):
        with open_run(tiny_job(corpus, run_dir=tmp_path / name), quiet=True) as run:
            train_to(run, last)

    train("run", 4)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=os.link)
    for name, last in [("copy", 10), ("run", 6), ("copy", 12)]:
        train(name, last)
    assert [column(tmp_path / name, "step") for name in ("run", "copy")] == [list(range(1, 7)), list(range(1, 13))]
