"""NeMo's Hydra YAML for GPT, BERT, T5 and UL2."""

import re
from pathlib import Path

from raymega.importers.draft import Draft
from raymega.importers.nemo import data, leftovers, model, training
from raymega.importers.nemo.compose import compose
from raymega.importers.nemo.interpolate import resolve
from raymega.importers.sheet import Sheet
from raymega.importers.source import Source


def matches(source: Source) -> bool:
    sections = set(re.findall(r"^(trainer|model|defaults|exp_manager):[ \t]*(?:#.*)?$", source.text, re.MULTILINE))
    return len(sections) >= 2 or ("model" in sections and "micro_batch_size:" in source.text)


def convert(source: Source) -> Draft:
    draft = Draft("nemo")
    cells, missing = compose(source.text, Path(source.path), draft)
    sheet = Sheet(draft, source.path, resolve(cells, source.variables, source.path))
    family = data.map_family(sheet)
    data.map_data(sheet, family)
    model.map_model(sheet, family, missing)
    training.map_training(sheet)
    training.review_comments(draft, source.text)
    leftovers.account(sheet)
    return draft
