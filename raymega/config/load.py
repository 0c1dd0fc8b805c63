"""Reading a config from YAML and dotted overrides, and writing one."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from raymega.config.assign import assign
from raymega.config.decode import SettingError, decode, encode
from raymega.config.home import read_home
from raymega.config.schema import Config, Unset
from raymega.config.written import apply_preset, as_written
from raymega.errors import ConfigError
from raymega.storage.paths import StoragePath, storage_path
from raymega.storage.text import read_text

VERSION = 1
MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # counted after aliases are expanded

_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u3000\ufeff]")
_QUOTED_OR_COMMENT = re.compile(r"""(?<![^\s\[{,])("[^"\n]*"|'[^'\n]*'|#.*)""")

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Sequence[str] | Mapping[str, Any]


class _Loader(yaml.SafeLoader):
    """YAML whose numbers read as people mean them: 1e-8 is a number; 010, 1:30 and dates are not special."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested over {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) not in ("int", "float", "timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"^[-+]?(0|[1-9][0-9_]{0,40})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"^[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"),
    list("-+0123456789."),
)


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Return the config in a YAML file, a mapping or a `Config`, checked key by key.

    `overrides` are `"optim.lr=1e-4"` strings, whose values are YAML, or a mapping of dotted keys to values.
    """
    if isinstance(source, Config | Mapping):
        given = parse_overrides(overrides)
        return _decode(as_written(source, given), {}, "", given)
    path = os.fspath(source)
    _refuse_lookalikes(path)
    text = read_text(path, limit=MAX_BYTES, what="config")
    try:
        return _load_text(text, path, overrides)
    except ConfigError as error:
        raise _blame_odd_space(text, path, overrides, error) from None


def _load_text(text: str, path: str, overrides: Overrides) -> Config:
    data, lines = parse_yaml(text, path)
    data = {} if data is None else data
    if not isinstance(data, dict):
        raise ConfigError(f"{path} is not a raymega config: it must be YAML with sections such as `data:`")
    _follow_moved_run(path, data)
    return _decode(data, lines, path, overrides)


def _blame_odd_space(text: str, path: str, overrides: Overrides, error: ConfigError) -> ConfigError:
    """YAML takes a pasted no-break space for a letter, and then fails somewhere else. Name it, if it is the cause."""
    masked = _QUOTED_OR_COMMENT.sub(lambda found: "x" * len(found[0]), text)
    spaces = [found.start() for found in _ODD_SPACE.finditer(masked)]
    # Between two words it is part of a value.
    at = next((at for at in spaces if not (text[at - 1 : at].isalnum() and text[at + 1 : at + 2].isalnum())), None)
    if at is None:
        return error
    try:
        _load_text(_ODD_SPACE.sub(" ", text), path, overrides)
    except ConfigError as other:
        if str(other) == str(error):
            return error
    line = text.count("\n", 0, at) + 1
    column = at - text.rfind("\n", 0, at)
    name = unicodedata.name(text[at]).lower()
    return ConfigError(
        f"{path}, line {line}: column {column} holds U+{ord(text[at]):04X} ({name}), which YAML does not take for a "
        "space; replace it, and any other, with an ordinary space"
    )


def _decode(data: dict[str, Any], lines: dict[str, int], path: str, overrides: Overrides) -> Config:
    version = data.pop("version", VERSION)
    if version != VERSION:
        raise ConfigError(f"the config has version {version!r}, and this raymega reads {VERSION}; upgrade raymega")
    for key, value in parse_overrides(overrides).items():
        assign(data, key, value)
        lines = {name: line for name, line in lines.items() if not f"{name}.".startswith(f"{key}.")}
    try:
        config = decode(Config, data)
    except SettingError as error:
        where = f"{path}, line {lines[error.key]}: " if error.key in lines else ""
        message = f"{where}{error}"
        if "\\xa0" in str(error):
            message += "; \\xa0 is a no-break space, so type an ordinary one there"
        raise ConfigError(message) from None
    return config if config.preset is None else apply_preset(config, data)


def _refuse_lookalikes(path: str) -> None:
    if path.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        raise ConfigError(f"{path} is a launch script; make a config of it with `raymega import {path} --out job.yaml`")
    if path.endswith(".py"):
        raise ConfigError(f"{path} is a Python file, which raymega never runs; start it with `python {path}`")
    own = os.path.join(path, "config.yaml")
    if os.path.isfile(own):
        raise ConfigError(f"{path} is a folder; its config is {own}")


def _follow_moved_run(path: str, data: dict[str, Any]) -> None:
    """A run's own config.yaml means the folder that it is in, unless its run.dir was edited."""
    file = storage_path(path)
    run = data.get("run")
    if file.name != "config.yaml" or not isinstance(run, dict) or not (file.parent / "run.json").stat():
        return
    written = str(run.get("dir"))
    home = read_home(file.parent)
    unedited = home.dir in (written, written.partition("?")[0]) if home else _saved_in(file.parent, written)
    if unedited:
        run["dir"] = str(file.parent)


def _saved_in(run_dir: StoragePath, former: str) -> bool:
    """Whether a run that is older than home.json was there: its events name each checkpoint's path."""
    path = json.dumps(f"{former.partition('?')[0]}/checkpoints/step-").removesuffix('"')
    events = run_dir / "events.jsonl"
    return events.stat() is not None and f'"path": {path}'.encode() in events.read()


def dump_config(config: Config) -> str:
    """Return YAML that `load_config` reads back as `config`."""
    return dump_yaml({"version": VERSION, **encode(config)})


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line."""


_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence(_TAG + "seq", items, flow_style=True))
_Dumper.add_representer(Unset, lambda dumper, text: dumper.represent_str(str(text)))
_Dumper.add_implicit_resolver(_TAG + "float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789."))


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return encode(overrides)
    values = {}
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals or not key.strip() or key.startswith("-"):
            raise ConfigError(f"{text!r} is not an override; write section.key=value, such as optim.lr=1e-4")
        values[key.strip()] = parse_yaml(value, f"the override {key}")[0]
    return values


def parse_yaml(text: str, origin: str) -> tuple[Any, dict[str, int]]:
    """Return the data in `text`, and the line of each dotted key."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None, {}
        lines = _key_lines(node)
        return loader.construct_document(node), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "indent with spaces, not tabs" if "\\t" in str(error.problem) else "correct the YAML there"
        raise ConfigError(f"{origin}{line}: {error.problem}; {advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} is not YAML: {str(error).splitlines()[0]}") from None


def _key_lines(root: yaml.Node) -> dict[str, int]:
    """Walk the document as it would expand, refusing repeated keys and runaway aliases."""
    lines: dict[str, int] = {}
    pending = [(root, "", 0)]
    count = 0
    while pending:
        node, path, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            problem = f"expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, f"{path}{index}.", depth + 1) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                key = f"{path}{name.value if isinstance(name, yaml.ScalarNode) else '?'}"
                if key in lines:
                    problem = f"{key} is already set on line {lines[key]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
                lines[key] = name.start_mark.line + 1
                pending.append((value, f"{key}.", depth + 1))
    return lines
