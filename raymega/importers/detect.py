"""From a launch file to a reviewed config, whatever its dialect."""

from raymega.config.load import load_config
from raymega.config.schema import Config
from raymega.errors import ConfigError, UserError
from raymega.importers import deepspeed, megatron, nemo, squad, vscode
from raymega.importers.draft import Draft
from raymega.importers.review import review, review_script
from raymega.importers.source import Source

# Those that go by the text come first: the rest read it as shell, which may fail.
_TEXTUAL = (vscode, nemo)
_SHELL = (megatron, deepspeed, squad)
_WITH_PRESETS = (vscode, squad)


def import_source(source: Source) -> tuple[Draft, Config]:
    dialect = next((dialect for dialect in (*_TEXTUAL, *_SHELL) if dialect.matches(source)), None)
    if dialect is None:
        runs = f" It runs {source.launch.program.text} on line {source.launch.line}." if source.launch else ""
        raise UserError(
            f"{source.path} is not a launch file that raymega knows.{runs} Give a script that starts Megatron, "
            "DeepSpeed BERT or NVIDIA's SQuAD, a launch.json, or NeMo's YAML"
        )
    if source.preset and dialect not in _WITH_PRESETS:
        raise UserError(f"{source.path} has no presets; leave out --preset")
    draft = dialect.convert(source)
    if dialect in _SHELL:
        review_script(draft, source.script, source.launch)
    return draft, finish(draft, source.path)


def finish(draft: Draft, origin: str) -> Config:
    """Return the draft's config, and add what a review of that finds."""
    if lacking := [f"{entry.setting}: {entry.detail}" for entry in draft.entries if entry.fate == "unsupported"]:
        draft.values["unsupported"] = lacking
    try:
        config = load_config({}, draft.values)
    except ConfigError as error:
        key = str(error).split()[0]
        entry = next((e for e in draft.entries if e.fate == "mapped" and f"{key}=" in e.detail), None)
        place = f"{origin}, line {entry.line}" if entry and entry.line else origin
        raise UserError(f"{place}: {error}; correct {entry.setting if entry else 'the setting behind it'}") from None
    draft.findings[:0] = review(config)
    return config
