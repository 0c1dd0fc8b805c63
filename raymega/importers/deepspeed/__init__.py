"""Habana's DeepSpeed BERT: `run_pretraining.py`, with its model JSON, DeepSpeed JSON and hostfile."""

import re

from raymega.errors import UserError
from raymega.importers.deepspeed.hosts import map_workers
from raymega.importers.deepspeed.pretraining import SWITCHES, map_pretraining
from raymega.importers.draft import Draft
from raymega.importers.readers import flag_sheet
from raymega.importers.source import Source


def matches(source: Source) -> bool:
    return all(re.search(rf"--{flag}\b", source.text) for flag in ("deepspeed(_config)?", "config_file", "input_dir"))


def convert(source: Source) -> Draft:
    if source.launch is None:
        raise UserError(f"{source.path} starts no Python program; import the script that runs run_pretraining.py")
    draft = Draft("deepspeed-bert")
    workers = map_workers(source, source.launch, draft)
    map_pretraining(source, flag_sheet(source, source.launch, draft, SWITCHES), workers)
    return draft
