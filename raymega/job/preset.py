"""Fixing a preset's values as a job is planned, so that nothing chooses them again."""

from dataclasses import replace

from raymega.config.decode import encode, flatten
from raymega.config.preset import peak_rate
from raymega.config.schema import AppliedPreset, BertTask, Config
from raymega.data.files import formats

_ANNOUNCED = ("model.style", "optim.kind", "optim.lr")
_FAR = 8  # a rate that is this many times off was probably meant for another optimizer


def settle_preset(config: Config) -> tuple[Config, tuple[str, ...]]:
    """Return the config without its preset, and what to tell the user about that."""
    preset = config.preset
    if not isinstance(preset, AppliedPreset):
        return config, ()
    config = replace(config, preset=None)
    if isinstance(config.task, BertTask) and "hdf5" in formats(config.data).values():  # already masked
        masks = {
            key: getattr(BertTask, key) for key in ("mask_prob", "eval_mask_prob") if f"task.{key}" in preset.chosen
        }
        config = replace(config, task=replace(config.task, **masks))
    values = flatten(encode(config))
    shown = "".join(f"{key}={values[key]}, " for key in _ANNOUNCED if key in preset.chosen)
    notes = [f"preset={preset} chose {shown}and more: the run's config.yaml has every value."]
    own_rate = peak_rate(config)
    if not own_rate / _FAR <= config.optim.lr <= own_rate * _FAR:
        notes.append(
            f"warning: optim.lr={config.optim.lr:g} is far from {own_rate:g}, the rate for which the preset's other "
            "values are made; remove optim.lr unless you tuned it with the preset."
        )
    return config, tuple(notes)
