"""A user's text stays text on a terminal and in a spreadsheet, and a bug is shown as one."""

import csv
import io
import shutil

import pytest

import raymega
from raymega.config.load import dump_config
from raymega.sweeps import results
from raymega.tracking.console import ConsoleReporter
from tests.commands import raymega_command
from tests.ranks import train_on_ranks
from tests.tiny import tiny_config

ODD = "a\x1b]0;b\x07\x9b"


def assert_spelled_out(text):
    assert "\\x1b" in text
    assert text.replace("\n", "").isprintable(), ascii(text)


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    shutil.copytree(corpus, folder / ODD)
    config = tiny_config(folder / ODD, "gpt", folder / ODD / "run", train__steps=1)
    train_on_ranks(1, config)
    (folder / "job.yaml").write_text(dump_config(config))
    (folder / "key.yaml").write_text('optim: {"a\\e[2J": 1}')
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "key.yaml"),
        ("train", f"{ODD}.yaml"),
        ("train", "job.yaml", 'data.paths="a\\e[2J/none"'),
        ("plan", "job.yaml", 'data.paths="a\\e[2J/none"'),
        ("status", f"{ODD}/run"),
        ("status", "job.yaml", ODD),
        ("status", f"--{ODD}"),
        ("report", f"{ODD}/run"),
        ("inspect", f"{ODD}/run"),
        ("inspect", f"{ODD}/run", "--step", "1"),
        ("inspect", f"{ODD}/documents"),
        ("prepare", f"{ODD}/none.txt", "--out", "x", "--train-tokenizer", "bpe", "--vocab-size", "300"),
    ],
    ids=ascii,
)
def test_a_command_prints_no_control_character(folder, monkeypatch, arguments):
    monkeypatch.chdir(folder)
    done = raymega_command(*arguments)
    assert "Traceback" not in done.err
    assert_spelled_out(done.out + done.err)


def test_nor_does_an_exception_in_a_program(folder):
    with pytest.raises(raymega.UserError) as caught:
        raymega.load_config(folder / "key.yaml")
    assert_spelled_out(str(caught.value))


def test_nor_does_a_run(capsys):
    reporter = ConsoleReporter(10, 1)
    reporter.event({"event": "data", "message": f"question {ODD}\n  has no answer"})
    reporter.event({"event": "checkpoint", "step": 1, "path": ODD})
    reporter.metrics({"step": 1, "valid_loss": 1.0, ODD: 2.0})
    assert_spelled_out(out := capsys.readouterr().out)
    assert len(out.splitlines()) == 4


def test_a_sweep_shows_text_as_text():
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1"]
    table = [[*formulas, -1.5, None, "plain", "\t=1", ODD]]
    (row,) = csv.reader(io.StringIO(results.as_csv(table).decode()))
    assert row == [*(f"'{text}" for text in formulas), "-1.5", "", "plain", "\\t=1", ascii(ODD)[1:-1]]
    assert_spelled_out(results.as_text(table))


@pytest.mark.parametrize("kind", [FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError, ValueError])
def test_a_bug_shows_its_traceback(monkeypatch, tmp_path, kind):
    def broken(*_):
        raise kind(2, "No such file", str(tmp_path / "ours.html")) from RuntimeError(ODD)

    monkeypatch.setattr(raymega, "report", broken)
    monkeypatch.setenv("LOCAL_RANK", "1")
    done = raymega_command("report", tmp_path)
    assert (done.status, "in broken" in done.err, "raymega: error" in done.err) == (1, True, False)
    assert_spelled_out(done.err)


def test_a_wrong_path_on_the_command_line_is_a_mistake(monkeypatch, tmp_path):
    monkeypatch.setattr(raymega, "report", lambda run, out: (tmp_path / "missing").read_text())
    done = raymega_command("report", tmp_path / "missing")
    assert (done.status, done.err.count("\n"), "check the path" in done.err) == (2, 1, True)
