"""An export that finds no room gives one message, and leaves nothing."""

import errno
import os
import resource
import subprocess

import pytest

from raymega.weights.export import folder as exporting
from tests.commands import raymega_command
from tests.ranks import on_ranks, train_on_ranks
from tests.tiny import tiny_config


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path_factory.mktemp("run"), train__steps=1)).dir


def assert_refused(done, disk):
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done
    assert "make room" in done.err
    assert list(disk.iterdir()) == []


def export_within(limit, run, out):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return raymega_command("export", run, "--out", out)


def test_a_limit_on_the_size_of_files(run, tmp_path):
    assert_refused(on_ranks(1, export_within, 50_000, run, tmp_path / "new/model")[0], tmp_path)


def test_a_disk_that_fills_at_any_page(run, tmp_path):
    assert raymega_command("export", run, "--out", tmp_path / "whole").status == 0
    page = resource.getpagesize()
    pages = sum(-(-file.stat().st_size // page) for file in (tmp_path / "whole").iterdir())
    (disk := tmp_path / "disk").mkdir()
    for size in {1, max(1, pages // 2), *range(max(1, pages - 6), pages)}:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * page}", "none", disk], check=False).returncode:
            pytest.skip("a tmpfs cannot be mounted here")
        try:
            assert_refused(raymega_command("export", run, "--out", disk / "new/model"), disk)
        finally:
            subprocess.run(["umount", disk], check=True)


def test_another_failure_is_not_taken_for_a_full_disk(run, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))

    monkeypatch.setattr(exporting, "write_tokenizer", fail)
    done = raymega_command("export", run, "--out", tmp_path / "model")
    assert (done.status, "Traceback" in done.err, list(tmp_path.iterdir())) == (1, True, [])
