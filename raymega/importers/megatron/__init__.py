"""Megatron-LM and Megatron-DeepSpeed: BERT, GPT, Llama-style models and T5."""

import re
from pathlib import PurePosixPath

from raymega.importers.draft import Draft
from raymega.importers.launch import Launch
from raymega.importers.megatron import data, deepspeed, flags, launcher, model, training
from raymega.importers.megatron.arguments import read_arguments
from raymega.importers.source import Source

_TELLTALES = re.compile(
    r"--((encoder-)?num-layers|num-attention-heads|hidden-size|(micro|global)-batch-size|seq-length"
    r"|train-(iters|samples)|tensor-model-parallel-size)(=.*)?"
)


def is_megatron(launch: Launch) -> bool:
    named = re.search(r"pretrain_(gpt|bert|t5|llama)", PurePosixPath(launch.program.text).name)
    return sum(bool(_TELLTALES.fullmatch(word.text)) for word in launch.arguments) >= (0 if named else 2)


def matches(source: Source) -> bool:
    return source.launch is not None and is_megatron(source.launch)


def convert(source: Source) -> Draft:
    assert source.launch
    draft = convert_launch(source.launch, source)
    launcher.account_for_script(draft, source.script, source.launch)
    return draft


def convert_launch(launch: Launch, source: Source) -> Draft:
    """`source` is the file that holds the command, and leads to its side files."""
    draft = Draft("megatron")
    sheet = read_arguments(draft, source.path, launch)
    kind = data.map_task(sheet, launch.program)
    flags.map_direct(sheet, kind)
    data.map_data(sheet, kind)
    model.map_model(sheet, kind)
    launcher.map_ranks(draft, launch)
    json = deepspeed.open_json(sheet, source)
    training.map_training(sheet, launch.world_size, json)
    training.map_run(sheet, source.path)
    if json is not None:
        deepspeed.map_json(sheet, json)
    flags.account_for_rest(sheet)
    return draft
