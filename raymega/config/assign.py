"""Setting a dotted key in a config's plain data."""

from typing import Any

from raymega.config.decode import SettingError, decode, encode
from raymega.config.schema import Config


def assign(data: dict[str, Any], key: str, value: Any) -> None:
    max_splits = 2 if key.startswith("sweep.space.") else -1  # the names under sweep.space have dots
    *path, name = key.split(".", max_splits)
    data = section(data, path)
    if key == "task.kind" and data.get("kind", "bert") != value:
        _drop_task_defaults(data)
    # An override is meant to win over what the file says in another way.
    if key == "optim.warmup_steps":
        data.pop("warmup_fraction", None)
    if key == "optim.warmup_fraction" and value is not None:
        data.pop("warmup_steps", None)
    if key == "optim.wsd_decay_steps" and value is not None:
        data.pop("wsd_decay_fraction", None)
    if key == "optim.wsd_decay_fraction" and value is not None:
        data.pop("wsd_decay_steps", None)
    if key == "layout.pipeline" and value == 1:
        data.pop("interleave", None)
    data[name] = value


def section(data: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the mapping under `names`, made if need be, as a copy that YAML's aliases do not share."""
    for name in names:
        data[name] = dict(data[name]) if isinstance(data.get(name), dict) else {}
        data = data[name]
    return data


def _drop_task_defaults(task: dict[str, Any]) -> None:
    """Forget what the old task merely defaulted, so that `task.kind=gpt` works on a fully written config."""
    try:
        defaults = encode(decode(Config, {"task": {"kind": task.get("kind", "bert")}}).task)
    except SettingError:
        return
    for name in [name for name, value in task.items() if name in defaults and defaults[name] == value]:
        del task[name]
