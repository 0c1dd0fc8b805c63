"""A made-up record whose figures can be worked out by hand."""

import json

from raymega.config.load import dump_config, load_config
from raymega.run.folder import RunInfo
from raymega.storage.paths import storage_path


def write_record(folder, message="Rank 1 was lost"):
    """Steps of 10 s. A fault costs 20 of them and halves the workers; later the driver dies for an hour."""
    folder.mkdir(exist_ok=True)
    RunInfo("0" * 32, "").write(storage_path(folder))
    (folder / "config.yaml").write_text(
        dump_config(load_config({"data": {"paths": message}, "run": {"mlflow": False}}))
    )

    def start(time, step, workers, lost=0, cost=0, until=None):
        details = {"lost_steps": lost, "lost_worker_seconds": cost, "lost_until": until}
        return {"event": "start", "time": time, "step": step, "workers": workers, **details}

    def save(time, step):
        return {"event": "checkpoint", "time": time, "step": step, "stall_seconds": 2.0, "seconds": 30.0}

    events = [
        {"event": "open", "time": 0},
        {"event": "data", "time": 1, "message": message},
        start(50, 0, 4),
        save(1080, 100),
        {"event": "fault", "time": 1260, "step": 120, "message": message, "level": "warning"},
        start(1312, 100, 2, 20, 20 * 10 * 4, 1252),
        save(2340, 200),
        {"event": "open", "time": 5964},
        start(6000, 200, 2, 5, 5 * 10 * 2, 2364),
        save(7002, 300),
        {"event": "end", "time": 7002, "step": 300, "status": "finished"},
    ]
    metrics = [
        {"step": step, "time": (50, 1312, 6000)[(step - 1) // 100] + 10 * ((step - 1) % 100 + 1), "samples": step}
        | {"loss": 9 if step == 150 else 3 + 40 / (step + 9) + step % 3 / 50, "lr": 1e-3, "grad_norm": 1.0}
        | {"tokens": 500, "seconds": 10, "data_seconds": 1, "workers": 4 if step <= 100 else 2}
        for step in range(1, 301)
    ]
    metrics[7]["loss"] = None
    for name, lines in (("events", [{"message": event["event"]} | event for event in events]), ("metrics", metrics)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
