"""A run that began with `preset: fast` resumes from its user's file only while the preset gives the same values."""

import json
from pathlib import Path

import pytest

from raymega.config.decode import encode, flatten
from raymega.config.load import load_config

CASES = json.loads(Path(__file__).with_name("preset.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_the_preset_chooses_what_it_did(case):
    config = load_config({"preset": "fast"}, case.split())
    values = flatten(encode(config))
    assert {key: values[key] for key in config.preset.chosen} == CASES[case]
