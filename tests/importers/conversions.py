"""Importing a file with one dialect, and looking at the result."""

from raymega.config.load import load_config
from raymega.importers.launch_file import LaunchFile


def convert(dialect, path, text=None, *, preset=None, variables=None):
    if text is not None:
        path.write_text(text)
    launch_file = LaunchFile.read(path, variables, preset)
    assert dialect.matches(launch_file)
    conversion = dialect.convert(launch_file)
    config_of(conversion)
    return conversion


def config_of(conversion):
    return load_config({}, conversion.values)


def settings(conversion, fate):
    return " | ".join(entry.setting for entry in conversion.entries if entry.fate == fate)


def found(conversion, words):
    return any(words in finding for finding in conversion.findings)
