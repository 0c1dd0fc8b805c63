"""Working out what a shell script would run, without running any of it."""

from raymega.importers.shell.interpreter import interpret
from raymega.importers.shell.script import Command, Script, Word

__all__ = ["Command", "Script", "Word", "interpret"]
