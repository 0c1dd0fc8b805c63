"""The report's figures, its page in a real browser, and its place in MLflow."""

import math
import os
import re
import shlex
import shutil
import subprocess

import pytest
from mlflow import MlflowClient

import raymega
from tests.commands import raymega_command
from tests.faulty import Faulty
from tests.ranks import on_ranks, train_on_ranks
from tests.reporting.records import write_record
from tests.tiny import column, tiny_config

HOSTILE = """</td></title></pre></svg><script>document.title='run'</script><img src=x onerror="alert(1)">{{ 7*7 }}"""


def test_the_accounts_of_a_known_record(tmp_path):
    found = raymega_command("report", write_record(tmp_path), "--json").json
    uses = {"training": 9 * 800, "data": 800, "saving": 2 * (4 + 2 + 2), "starting": 50 * 4, "repeated": 800 + 100}
    assert found["worker_seconds"] == uses | {"restarting": 2 * (60 + 36), "evaluation": 0, "other": 0}
    keys = ("kind", "step", "repeated_steps", "offline_seconds", "useful_worker_seconds", "lost_worker_seconds")
    assert [tuple(incident[key] for key in keys) for incident in found["incidents"]] == [
        ("fault", 120, 20, 0, 4000, 800 + 2 * 60),
        ("driver lost", 205, 5, 3600, 2000, 100 + 2 * 36),
    ]
    best = math.sqrt(2 * 2.0 * (1202 + 1052 + 1002) / 2)
    assert (found["interval"]["seconds"], found["interval"]["steps"]) == (pytest.approx(best), 8)
    assert found["spikes"] == [150]


def test_a_browser_shows_the_marks_and_runs_none_of_the_users_text(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    raymega.report(write_record(tmp_path / "a <b>run", HOSTILE), page := tmp_path / "page.html")
    # The page's own policy would stop a script. Without it, the escaping alone is tested, and the probe can run.
    text, policies = re.subn('<meta http-equiv="Content-Security-Policy".*', "", page.read_text())
    probe = """<script>const all = selector => [...document.querySelectorAll(selector)];
    const plot = all("figure > svg")[0], left = plot.querySelector(".grid").getBoundingClientRect();
    const step = mark => Math.round(300 * (mark.getBoundingClientRect().x - left.x) / left.width);
    document.body.textContent = [document.title, all("script, img, [src]").length, all("figure").length,
        [...plot.querySelectorAll(".mark line")].map(step), document.documentElement.scrollWidth <= innerWidth,
        all("#incidents .prose")[0].textContent.length].join("|")</script>"""
    page.write_text(text + probe)
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += [
        "--disable-component-update",
        f"--user-data-dir={tmp_path}/profile",
        *["--no-sandbox"] * (not os.geteuid()),
    ]
    command = [browser, "--headless", *quiet, "--window-size=500,900", "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert policies == 1
    assert f"<body>a &lt;b&gt;run|1|5|120,205|true|{len(HOSTILE)}" in shown


def test_a_run_attaches_its_page_whose_command_leaves_out_a_spike(corpus, tmp_path):
    run, settings = tmp_path / "my run", {"train__steps": 40, "run__checkpoint_every": 30, "run__mlflow": True}
    summary = train_on_ranks(1, tiny_config(corpus, "gpt", run, **settings), task=Faulty("spike", (36,)))
    client = MlflowClient(summary.tracking_uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("raymega").experiment_id])
    assert "finished, step 40 of 40" in tracked.data.tags["raymega.progress"]
    (attached,) = tmp_path.glob("mlflow-artifacts/**/report.html")
    page = attached.read_text()
    attached.unlink()
    assert raymega.report(run)["attached"] and attached.read_text() == page == (run / "report.html").read_text()

    for command in re.findall(r"<pre>raymega (.*?)</pre>", page)[:2]:
        words = shlex.split(command.replace("&#39;", "'")) + ["run.mlflow=false"] * command.startswith("train")
        assert on_ranks(1, raymega_command, *words)[0].status == 0
    assert column(tmp_path / "my run-without-36", "skipped") == [step == 36 for step in range(1, 41)]


def test_a_drain_that_ends_in_a_fault_is_a_failure_even_in_a_folder_named_checkpoints(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    events = write_record(tmp_path / "checkpoints/gpt") / "events.jsonl"
    lines = events.read_text().splitlines(keepends=True)
    lines.insert(4, '{"event": "drain", "time": 1255, "step": 120, "message": "A node is being taken away"}\n')
    events.write_text("".join(lines))
    found = raymega.report(events.parent)
    assert (found["incidents"][0]["kind"], found["interval"]["failures"]) == ("fault", 2)


def test_steps_that_only_a_dead_drivers_status_file_knew_count_as_lost(tmp_path):
    events = write_record(tmp_path) / "events.jsonl"
    events.write_text(events.read_text().replace('"time": 5964', '"time": 5964, "last_step": 208, "last_heard": 2394'))
    lost = raymega.report(tmp_path)["incidents"][1]
    assert (lost["repeated_steps"], lost["lost_worker_seconds"], lost["offline_seconds"]) == (8, 160 + 2 * 36, 3570)
