"""Hydra's `defaults` list: one flat mapping from a file and those that it includes.

`OmegaConf.merge` is not used, since it would lose the file and line of each setting, which the report gives.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymega.config.decode import flatten
from raymega.config.load import MAX_BYTES, MAX_VALUES, parse_yaml
from raymega.errors import UserError
from raymega.importers.conversion import Conversion
from raymega.importers.settings import Setting
from raymega.storage.text import read_text

MAX_INCLUDES = 32
_PACKAGE = re.compile(r"^#\s*@package\s+(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Include:
    name: str  # relative to the including file, without a suffix
    package: str  # where it is mounted; empty for the root
    placed: bool  # the list names the package, which then wins over the file's header
    optional: bool


def compose(text: str, path: Path, conversion: Conversion) -> tuple[dict[str, Setting], list[Include]]:
    """Return every setting by its dotted key, and the includes that were not found."""
    composer = _Composer(path, conversion)
    composer.add(text, path, "")
    return composer.by_name, composer.missing


@dataclass
class _Composer:
    root: Path
    conversion: Conversion
    by_name: dict[str, Setting] = field(default_factory=dict)
    missing: list[Include] = field(default_factory=list)
    includes: int = 0

    def add(self, text: str, path: Path, package: str) -> None:
        data, lines = parse_yaml(text, str(path))
        data = {} if data is None else data
        defaults = (data.pop("defaults", None) or []) if isinstance(data, dict) else None
        if not isinstance(defaults, list):
            raise UserError(f"{path} is not a Hydra config: write a mapping, in which `defaults` is a list")
        file = "" if path == self.root else path.name
        line = lines.get("defaults")
        own = {_join(package, key): Setting(value, lines.get(key), file) for key, value in flatten(data).items()}
        for item in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if item == "_self_":
                self.by_name |= own
            else:
                self._include(item, path, package, line)
        if len(self.by_name) > MAX_VALUES:
            raise UserError(f"{path} and its includes hold over {MAX_VALUES:,} settings; is it the right file?")

    def _include(self, item: Any, parent: Path, package: str, line: int | None) -> None:
        where = f"{parent}, line {line}"
        label = f"defaults: {str(item).strip('{}')}".replace("'", "")
        if parent != self.root:
            line = None  # the report's lines are those of the imported file
        if (include := _parse(item, package, where)) is None:
            return self.conversion.note("not needed", label, "it selects no file, or only configures Hydra", line)
        self.includes += 1
        if self.includes > MAX_INCLUDES:
            raise UserError(f"{where}: there are over {MAX_INCLUDES} includes; does a file include itself?")
        if (path := self._find(include.name, parent.parent)) is None:
            if include.optional:
                return self.conversion.note("not needed", label, "it is optional, and was not found", line)
            self.missing.append(include)
            return self.conversion.note(
                "unknown", label, f"{include.name}.yaml was not found beside {parent.name}", line
            )
        text = read_text(path, limit=MAX_BYTES, what="included config")
        header = None if include.placed else _PACKAGE.search(text)
        mount = _mount("", header[1]) if header and header[1] != "_group_" else include.package
        self.conversion.note("mapped", label, f"{path.name} is read into {mount or 'the top level'}", line)
        self.add(text, path, mount)

    def _find(self, name: str, folder: Path) -> Path | None:
        for base in (folder, self.root.parent):
            for stem in (name, name.rpartition("/")[2]):
                for path in (base / f"{stem}.yaml", base / f"{stem}.yml"):
                    if len(name) < 200 and "\0" not in name and path.is_file():
                        return path
        return None


def _parse(item: Any, package: str, where: str) -> Include | None:
    """Read `name`, `name@package` or `[optional] group@package: name`."""
    if isinstance(item, dict) and len(item) == 1:
        [(head, option)] = item.items()
        if option is None:
            return None
    else:
        head, option = item, ""
    if not isinstance(head, str) or not head.split() or isinstance(option, list | dict):
        raise UserError(f"{where}: {item!r} in `defaults` is not understood; write `group@package: name`")
    *words, target = head.split()
    group, placed, mount = target.partition("@")
    if group.startswith("hydra/"):
        return None
    parts = [part for part in f"{group}/{option}".split("/") if part not in ("", ".")]
    mount = mount if placed else ".".join(parts[:-1])
    name = re.sub(r"\.ya?ml$", "", "/".join(parts))
    return Include(name, _mount(package, mount), bool(placed), "optional" in words)


def _mount(parent: str, package: str) -> str:
    if package.startswith("_global_"):
        return package.removeprefix("_global_").strip(".")
    return _join(parent, package.removeprefix("_here_").strip("."))


def _join(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
