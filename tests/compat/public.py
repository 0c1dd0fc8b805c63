"""The public interface as plain data. `python -m tests.compat.public` pins it in public.json."""

import dataclasses
import inspect
import json
from pathlib import Path

import typer
from raymega.exporter.folder import Exported
from raymega.search.ledger import Trial
from raymega.search.results import SweepResult

import raymega
from raymega import toolkit
from raymega.cli.main import app
from raymega.config import schema
from raymega.config.decode import describe, encode, hints, settings
from raymega.planner.plan import Plan

PINNED = Path(__file__).with_name("public.json")


def parameters(function):
    """Yield one fact for each. A positional parameter is pinned to its place."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else f"place {place}"
        yield f"{each.name}, {where}, {'required' if each.default is each.empty else 'optional'}"


def members(name, thing):
    yield name
    if inspect.isfunction(thing) or ("__init__" in vars(thing) and not getattr(thing, "_is_protocol", False)):
        yield from (f"{name}({fact})" for fact in parameters(thing))
    for attribute, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not attribute.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
            yield f"{name}.{attribute}"
            yield from (f"{name}.{attribute}({fact})" for fact in (parameters(value) if callable(value) else ()))


def facts():
    for module in (raymega, toolkit):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for result in (Exported, Plan, SweepResult, Trial):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))
    for key, owner, field in settings():
        assert getattr(schema, owner.__name__) is owner
        yield f"{owner.__name__}: {key} = {json.dumps(encode(getattr(owner(), field.name)))}"
        for form in describe(hints(owner)[field.name]).replace(", or ", " | ").split(" | "):
            yield f"{owner.__name__}: {key} takes {form}"
    for name, command in typer.main.get_command(app).commands.items():
        for place, param in enumerate(command.params):
            spellings = [option for option in (*param.opts, *param.secondary_opts) if option.startswith("-")]
            for spelling in spellings or [f"argument {place}"]:
                yield f"raymega {name} {spelling}{', required' * param.required}"


if __name__ == "__main__":
    PINNED.write_text(json.dumps(sorted(set(facts())), indent=0) + "\n")
