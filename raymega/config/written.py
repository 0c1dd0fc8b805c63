"""Giving a preset's values to the keys that the user left out, and telling those keys from the others again."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

from raymega.config.assign import assign, section
from raymega.config.decode import decode, encode, flatten
from raymega.config.preset import block_settings, obstacle, training_settings
from raymega.config.schema import AppliedPreset, Config
from raymega.errors import ConfigError

_SECTIONS = ("task", "model", "optim")  # in which a preset chooses keys


def apply_preset(config: Config, data: dict[str, Any]) -> Config:
    """Fill in the keys that `data`, from which `config` was decoded, leaves out."""
    if reason := obstacle(config):
        raise ConfigError(reason)
    written = flatten(data)
    chosen = []
    for choose in (block_settings, training_settings):
        for key, value in choose(config, written).items():
            if key not in written:
                assign(data, key, value)
                chosen.append(key)
        config = decode(Config, data)
    if not chosen:
        raise ConfigError(
            "preset=fast has no effect on a config that writes every key, as a run's config.yaml does; "
            "delete the keys under task, model and optim that it should choose"
        )
    preset = AppliedPreset(config.preset)
    preset.left_out = {key: value for key, value in _values(config).items() if key not in written}
    preset.chosen = tuple(chosen)
    return dataclasses.replace(config, preset=cast(Any, preset))


def as_written(source: Config | Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config as plain data. With a preset, that is without the keys that it may choose anew."""
    data: dict[str, Any] = encode(source)
    if isinstance(source, Config) and isinstance(source.preset, AppliedPreset):
        data |= {"preset": str(source.preset)} | {name: {} for name in _SECTIONS}
        for key, value in _written_values(source, source.preset).items():
            *path, name = key.split(".")
            section(data, path)[name] = value
        return data
    has_objects = isinstance(source, Config) or any(dataclasses.is_dataclass(source.get(name)) for name in _SECTIONS)
    if has_objects and overrides.get("preset", data.get("preset")) is not None:
        raise ConfigError(
            "a preset cannot be added to a Config or its sections, which do not tell the keys that you wrote from "
            'defaults; put it in the YAML file, or give plain dicts to raymega.load_config({"preset": "fast", ...})'
        )
    return data


def _written_values(config: Config, preset: AppliedPreset) -> dict[str, Any]:
    """A key that `dataclasses.replace` has changed since counts as written."""
    defaults = _values(Config(task=type(config.task)()))
    written = {}
    for key, value in _values(config).items():
        if key in preset.left_out:
            if _same(value, preset.left_out[key]) or (key.startswith("model.") and value is None):
                continue
            if key in preset.chosen and value is not None and _same(value, defaults.get(key)):
                raise ConfigError(
                    f"{key} is back at its default in a config with a preset, perhaps because its whole section was "
                    "replaced; change such a config with raymega.load_config(config, {dotted key: value})"
                )
        written[key] = value
    return written


def _values(config: Config) -> dict[str, Any]:
    return flatten({name: encode(getattr(config, name)) for name in _SECTIONS})


def _same(a: Any, b: Any) -> bool:
    return bool(a == b) and type(a) is type(b)  # an `Unset` equals its text
