"""The task, the corpus and the tokenizer."""

import re
from pathlib import PurePosixPath
from typing import Any

from raymega.config.check import UNFILLED
from raymega.importers.megatron.arguments import Flags
from raymega.importers.sheet import count, number
from raymega.importers.shell import Word

_NAMED = {"bert": "bert", "t5": "t5", "gpt": "gpt", "llama": "gpt"}
_T5_SPANS = {"task.mean_span": 5.0, "task.max_span": 10}


def map_task(sheet: Flags, program: Word) -> str:
    name = PurePosixPath(program.text).name
    if "--task" in sheet:
        sheet.choose("--task", "task.kind", {kind: kind for kind in ("bert", "gpt", "t5")}, _infer(sheet) or "gpt")
    elif kind := next((kind for word, kind in _NAMED.items() if word in name.lower()), None):
        sheet.draft.map(name, {"task.kind": kind}, program.line or None)
    elif kind := _infer(sheet):
        sheet.draft.assume("task.kind", kind, "from the flags; --task names another")
    else:
        raise sheet.error("--task", "is needed, since no flag tells which model this is; add --task gpt, bert or t5")
    if sheet.draft.values["task.kind"] == "t5":
        for key, value in _T5_SPANS.items():
            sheet.draft.assume(key, value, "Megatron's T5 fixes it")
    return str(sheet.draft.values["task.kind"])


def _infer(sheet: Flags) -> str | None:
    def text(name: str) -> str:
        return str(sheet.cells[name].value) if name in sheet else ""

    if text("--decoder-seq-length") or text("--decoder-num-layers"):
        return "t5"
    if text("--tokenizer-type").startswith("Bert") or text("--vocab-file").endswith(".txt"):
        return "bert"
    if any(map(text, ("--merge-file", "--tokenizer-type", "--tokenizer-model", "--swiglu", "--eod-mask-loss"))):
        return "gpt"
    if text("--bert-no-binary-head") or text("--mask-prob") or text("--data-path").endswith("_sentence"):
        return "bert"
    return "gpt" if text("--data-path").endswith("_document") else None


def map_data(sheet: Flags, task: str) -> None:
    _map_length(sheet)
    _map_paths(sheet)
    _map_tokenizer(sheet, task)
    if task == "bert":
        sheet.draft.comments["data.paths"] = "sentences; Megatron drops documents of just one"


def _map_length(sheet: Flags) -> None:
    name = sheet.first("--seq-length", "--encoder-seq-length")
    positions = sheet.get("--max-position-embeddings", count) if name not in sheet else None
    if positions is None:
        sheet.need(name, "data.seq_len", count)
        return
    sheet.draft.assume("data.seq_len", positions, "--seq-length is not set, so this is --max-position-embeddings")
    sheet.draft.findings.append(f"--seq-length is missing, and Megatron stops without it. {positions} is assumed.")


def _map_paths(sheet: Flags) -> None:
    name, draft = sheet.first("--data-path", "--train-data-path"), sheet.draft
    if "--mock-data" in sheet:
        draft.findings.append("The script trains on random tokens (--mock-data). Give raymega a corpus in data.paths.")
    if name in sheet:
        sheet.give(name, _blend(sheet, name))
    else:
        sheet.give("--mock-data" if "--mock-data" in sheet else name, {"data.paths": [UNFILLED]})
    if "--valid-data-path" in sheet:
        blend = _blend(sheet, "--valid-data-path")
        sheet.give("--valid-data-path", {"data.eval_paths": blend["data.paths"]})
        if "data.weights" in blend and len(blend["data.paths"]) > 1:
            draft.findings.append("The weights in --valid-data-path are not kept: raymega scores those files by size.")
    elif name == "--train-data-path":
        draft.assume("data.split", "100,0,0", "all of --train-data-path is trained on")
    else:
        sheet.take("--split", "data.split", _split, "969,30,1")


def _blend(sheet: Flags, name: str) -> dict[str, Any]:
    items = []
    for word in sheet.words[name]:
        weighted = not word.unknown and re.match(r"[\d.]+\s", word.text)
        items += word.text.split() if weighted else [f"{UNFILLED} {word.text}" if word.unknown else word.text]
    try:
        weights = [number(item) for item in items[::2]] if len(items) % 2 == 0 else []
    except ValueError:
        weights = []
    return {"data.paths": items[1::2], "data.weights": weights} if weights else {"data.paths": items or [UNFILLED]}


def _split(value: Any) -> str:
    shares = re.findall(r"[\d.]+", str(value))  # as Megatron does, which lets quotes and slashes through
    if not 1 <= len(shares) <= 3:
        raise ValueError("up to three shares, such as 949,50,1")
    return ",".join([*shares, "0", "0"][:3])


def _map_tokenizer(sheet: Flags, task: str) -> None:
    kind = sheet.get("--tokenizer-type", str, "" if task == "gpt" else "BertWordPieceLowerCase")
    name = sheet.first("--vocab-file", "--tokenizer-model", "--tokenizer-name-or-path")
    if kind and not kind.startswith(("Bert", "GPT2")):
        name = sheet.first("--tokenizer-model", "--tokenizer-name-or-path", "--vocab-file")
    if kind.startswith("Null") or name not in sheet:
        sheet.take("--vocab-size", "model.vocab_size", count)
        sheet.skip("--tokenizer-type", "it has no file; shards made by `raymega prepare` bring their tokenizer")
        return
    sheet.path(name, "data.tokenizer")
    if name == "--vocab-file" and kind.startswith("Bert"):
        sheet.give("--tokenizer-type", {"data.lowercase": "LowerCase" in kind})
        if "LowerCase" in kind and re.search(r"(?<!un)cased", PurePosixPath(sheet.cells[name].value).name):
            sheet.draft.findings.append("The vocabulary is named as cased, but the tokenizer lower-cases the text.")
    elif name == "--vocab-file":
        sheet.path("--merge-file", "data.merges")
    sheet.skip("--tokenizer-type", "the kind of tokenizer is read from its file")
    sheet.skip("--vocab-size", "the tokenizer gives the size")
