"""Megatron's flags, given straight to `raymega train`."""

import dataclasses
import re
from collections.abc import Sequence

from raymega.config.schema import Config
from raymega.importers.draft import Draft
from raymega.importers.launch import Launch, Option
from raymega.importers.megatron import convert_launch
from raymega.importers.shell import Word
from raymega.importers.source import Source

_OVERRIDE = re.compile(rf"({'|'.join(field.name for field in dataclasses.fields(Config))})(\.[\w.]+)?=")


def convert_flags(arguments: Sequence[str], ranks: int | None) -> tuple[Draft, list[str]]:
    """Return what the flags mean, and the `key=value` overrides among them. `ranks` is torchrun's count, if any."""
    words = tuple(Word(text, 0) for text in arguments if not _OVERRIDE.match(text))
    options = (Option("torchrun", "nproc_per_node", Word(str(ranks), 0), 0),) if ranks else ()
    launch = Launch(Word("raymega", 0), words, ("torchrun",) if ranks else ("unknown",), options)
    return convert_launch(launch, Source("megatron", "")), [text for text in arguments if _OVERRIDE.match(text)]
