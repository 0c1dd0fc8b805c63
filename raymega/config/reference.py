"""The page of every setting, written from the schema: `python -m raymega.config.reference > docs/config.md`."""

import inspect
from itertools import groupby

from raymega.config.decode import describe, encode, flatten, hints, settings
from raymega.config.load import MAX_BYTES, MAX_DEPTH, dump_yaml

_INTRODUCTION = f"""\
# Settings

<!-- Written by `python -m raymega.config.reference`. Edit raymega/config/schema.py instead. -->

A config is YAML, with one section for each heading below. Every key but `data.paths` has a default, and an unknown
key is an error. Overrides on the command line are dotted, and their values are YAML: `optim.lr=1e-4`,
`cluster.workers=[1,4]`. In Python, build a `raymega.Config` from the classes in `raymega.config.schema`.

`task`, `model`, `data`, `optim` and `train` are the recipe: they fix what is learned. The other sections may change
between restarts. Relative paths start from the working folder. A file may have up to {MAX_BYTES >> 20} MiB and
{MAX_DEPTH} levels; `version: 1` at its top is optional.
"""


def reference() -> str:
    parts = [_INTRODUCTION]
    for owner, entries in groupby(_in_sections(), key=lambda entry: entry[1]):
        rows = list(entries)
        first_key = rows[0][0]
        title = first_key.rpartition(".")[0] or "At the top"
        if first_key == "task.kind":
            title += f" ({describe(hints(owner)['kind'])})"
        parts.append(f"## {title}\n\n{inspect.getdoc(owner)}\n")
        table = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
        defaults = flatten(encode(owner()))
        for key, _, name, doc in rows:
            default = dump_yaml([defaults.get(name, {})]).strip()[1:-1]
            cells = [f"`{key}`", f"`{default}`", describe(hints(owner)[name]), doc]
            table.append("| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |")
        parts.append("\n".join(table) + "\n")
    return "\n".join(parts)


def _in_sections() -> list[tuple[str, type, str, str]]:
    entries = [(key, owner, field.name, field.metadata["doc"]) for key, owner, field in settings()]
    order = list(dict.fromkeys(owner for _, owner, _, _ in entries))
    return sorted(entries, key=lambda entry: order.index(entry[1]))


if __name__ == "__main__":
    print(reference(), end="")
