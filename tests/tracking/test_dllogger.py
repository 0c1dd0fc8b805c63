import json

from raymega.job.messages import Metrics
from raymega.launch.driver.open_run import open_run
from tests.tiny import events, tiny_job


def step(run, number, loss=1.0):
    record = {"step": number, "loss": loss, "lr": 0.1, "seconds": 0.5, "time": 1e9 + number, "samples": 8 * number}
    run.handle(Metrics(record | {"tokens": 9, "grad_norm": 1.0, "data_seconds": 0.0, "workers": 1}))


def read(file):
    lines = file.read_text().splitlines()
    assert all(line.startswith("DLLL {") for line in lines)
    return [json.loads(line[5:]) for line in lines]


def test_every_step_comes_once_across_restarts(corpus, tmp_path):
    job = tiny_job(corpus, run_dir=tmp_path / "run", run__dllogger="logs/dllogger.json", train__steps=4)
    with open_run(job, quiet=True) as run:
        for number in (1, 2, 3):
            step(run, number)
    with open_run(job, quiet=True) as run:
        run.recorder.rewind(2)
        run.recorder.event("start", "Resuming.", step=2, workers=1)
        step(run, 3, None)
        step(run, 4, 0.25)
        run.recorder.metrics({"step": 4, "valid_loss": 2.0})
    head, *steps, evaluation, summary = read(tmp_path / "run/logs/dllogger.json")
    assert head["step"] == "PARAMETER" and head["data"]["SEED"] == 1234
    assert [(line["step"], line["data"]["step_loss"]) for line in steps] == [
        ([0, 1], 1.0),
        ([0, 2], 1.0),
        ([0, 3], None),
        ([0, 4], 0.25),
    ]
    assert [float(line["elapsedtime"]) for line in steps] == [0.5, 1.5, 2.5, 3.5]
    assert all(isinstance(steps[0][key], str) for key in ("timestamp", "datetime", "elapsedtime"))
    assert evaluation["data"] == {"valid_loss": 2.0} and summary["step"] == []
    assert summary["data"] == {
        "e2e_train_time": 3.5,
        "training_sequences_per_second": 16.0,
        "final_loss": 0.25,
        "raw_train_time": 2.0,
        "valid_loss": 2.0,
    }


def test_a_file_that_cannot_be_used_only_warns(corpus, tmp_path):
    (tmp_path / "mine").write_text("precious")
    for number, name in enumerate((tmp_path / "mine", tmp_path / "mine/log", tmp_path, "metrics.jsonl")):
        folder = tmp_path / f"run{number}"
        with open_run(tiny_job(corpus, run_dir=folder, run__dllogger=str(name)), quiet=True) as run:
            step(run, 1)
        assert len(events(folder, "dllogger")) == 1
    assert (tmp_path / "mine").read_text() == "precious"


def test_a_file_of_nvidias_own_logger_is_written_anew(corpus, tmp_path):
    (file := tmp_path / "theirs.json").write_text('DLLL {"type": "METADATA"}\nDLLL {"step": 5}\n')
    with open_run(tiny_job(corpus, run_dir=tmp_path / "run", run__dllogger=str(file)), quiet=True) as run:
        step(run, 1)
    assert [line["step"] for line in read(file)] == ["PARAMETER", [0, 1], []]
