"""Comparing the recipe of a checkpoint with the one that would continue it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raymega.config.decode import encode, flatten
from raymega.config.schema import RECIPE_SECTIONS, Config

# Where the data and the first weights lie is not part of the recipe; their fingerprint is.
PLACES = (
    "data.paths",
    "data.eval_paths",
    "data.format",
    "data.tokenizer",
    "data.merges",
    "data.lowercase",
    "model.init_from",
)
_CHANGEABLE = ("optim.", "train.", "data.weights", "data.eval_paths", "model.dropout", "model.attention_")
_FIXED = ("optim.kind", "train.seed")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def acceptable(self) -> bool:
        """Whether the run can go on after it: the weights keep their meaning, and no sample is repeated."""
        if self.key == "data.eval_paths[0]" and None in (self.old, self.new):
            return False  # that would move the end of the training split
        return self.key.startswith(_CHANGEABLE) and self.key not in _FIXED

    def __str__(self) -> str:
        if self.key.startswith((*PLACES, "tokenizer")):
            return f"{self.key}: " + ("added" if self.old is None else "removed" if self.new is None else "new content")
        return f"{self.key}: {'null' if self.old is None else self.old} -> {'null' if self.new is None else self.new}"


def recipe(config: Config, fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """Return everything that fixes what is learned, by dotted key."""
    values = flatten({section: encode(getattr(config, section)) for section in RECIPE_SECTIONS})
    return {key: value for key, value in values.items() if key not in PLACES} | dict(fingerprint)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    return [Change(key, old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)]
