"""What a killed `prepare` left is removed by the next, and what a live one is writing never is."""

import os
import socket
import subprocess
import sys

import pytest

from raymega.data.shard_writer import write_shard
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare
from tests.processes import REPOSITORY

STALLED = """
import sys
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare

def progress(stage, *_):
    if stage == "Tokenizing":
        print(flush=True)
        sys.stdin.read()

prepare(PrepareOptions(inputs=(sys.argv[1],), out=sys.argv[2], tokenizer=sys.argv[3]), progress=progress)
"""


@pytest.fixture
def options(corpus, tmp_path):
    return PrepareOptions(
        inputs=(str(corpus / "text.txt"),), out=str(tmp_path / "web"), tokenizer=str(corpus / "vocab.txt")
    )


@pytest.fixture
def writer(options):
    command = [sys.executable, "-c", STALLED, *options.inputs, options.out, options.tokenizer]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def partial(folder):
    return list(folder.glob(".*.partial-*"))


def age(folder):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (1, 1))


def test_a_folder_stays_while_its_writer_lives_and_no_longer(options, writer, tmp_path):
    (folder,) = partial(tmp_path)
    age(folder)
    prepare(options)
    assert partial(tmp_path) == [folder]
    writer.kill()
    writer.wait()
    prepare(options)
    assert not partial(tmp_path)


def test_another_host_waits_until_the_folder_has_long_been_idle(options, writer, tmp_path, monkeypatch):
    writer.kill()  # which to another host may look the same as a lock that it cannot see
    writer.wait()
    monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    prepare(options)
    (folder,) = partial(tmp_path)
    age(folder)
    prepare(options)
    assert not partial(tmp_path)


def test_the_only_copy_of_an_older_shard_stays_until_there_is_a_new_one(options, writer, tmp_path):
    writer.kill()
    writer.wait()
    (folder,) = partial(tmp_path)
    (folder / "old.idx").touch()
    write_shard(tmp_path / "other", [[[1]]], 10)
    assert partial(tmp_path) == [folder]
    prepare(options)
    assert not partial(tmp_path)
