"""Importing a file with one dialect, and looking at the result."""

from raymega.config.load import load_config
from raymega.importers.source import Source


def convert(dialect, path, text=None, *, preset=None, variables=None):
    if text is not None:
        path.write_text(text)
    source = Source.read(path, variables, preset)
    assert dialect.matches(source)
    draft = dialect.convert(source)
    config_of(draft)
    return draft


def config_of(draft):
    return load_config({}, draft.values)


def settings(draft, fate):
    return " | ".join(entry.setting for entry in draft.entries if entry.fate == fate)


def found(draft, words):
    return any(words in finding for finding in draft.findings)
