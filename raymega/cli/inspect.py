"""`raymega inspect`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from raymega.cli.arguments import Json, Overrides, show
from raymega.display import format_bytes, format_table, format_value

Description = dict[str, Any]
_TEXTS = ("input", "original", "target")


def inspect(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A shard's prefix, a run folder, a checkpoint or a CONFIG.yaml.")
    ],
    overrides: Overrides = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show this step's batch, of a run or a config.")
    ] = None,
    document: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show this document of a corpus, counted from 0.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Look into a corpus, a checkpoint, or the batch of any step.

    \b
    raymega inspect corpus/mine            counts, lengths, and samples with their masks
    raymega inspect runs/mine              the newest checkpoint's recipe and integrity
    raymega inspect runs/mine --step 120   that step's text, masks and source documents
    """
    import raymega

    found = raymega.inspect(target, overrides or (), step=step, document=document)
    describe = {"corpus": _corpus, "document": _document, "checkpoint": _checkpoint, "step": _step}[found["kind"]]
    show(found, describe(found), as_json)
    if found.get("damage"):
        raise typer.Exit(1)


def _corpus(found: Description) -> Iterator[str]:
    lengths = dict(found["document_tokens"])
    measured = lengths.pop("measured")
    scanned = found["scanned_tokens"]
    of_documents = f" (of {measured:,} documents)" if measured < found["documents"] else ""
    of_tokens = f" (of {scanned:,} tokens)" if scanned < found["tokens"] else ""
    rows = [("corpus", found["path"]), ("documents", f"{found['documents']:,}")]
    if found["sequences"] != found["documents"]:
        rows.append(("sentences", f"{found['sequences']:,}"))
    rows += [("tokens", f"{found['tokens']:,}, as {found['dtype']}")]
    rows += [("in a document", ", ".join(f"{name} {count:,}" for name, count in lengths.items()) + of_documents)]
    rows += [("documents end in", found["closing_token"] or "no one token")]
    rows += [("highest id", f"{found['highest_id']:,}{of_tokens}")]
    if found["vocab_size"]:
        rows += [("vocabulary", f"{found['vocab_size']:,}"), ("unknown", f"{found['unknown_share']:.2%}{of_tokens}")]
    yield from format_table(rows)
    for example in found["examples"]:
        yield from ("", f"Document {example['document']:,}, {example['tokens']:,} tokens", f"  {example['text']}")
    if found["samples"]:
        yield from ("", f"What task.kind={found['task']} makes of it:")
    for sample in found["samples"]:
        yield from _sample(sample)
    for note in found["notes"]:
        yield from ("", note)


def _document(found: Description) -> Iterator[str]:
    yield f"Document {found['document']:,} of {found['path']}, {found['tokens']:,} tokens"
    yield from found["text"].split("\n")


def _step(found: Description) -> Iterator[str]:
    recorded = f", loss {format_value(found['loss'])}" if "loss" in found else ", not yet made"
    yield f"Step {found['step']:,}: {len(found['samples']):,} samples{recorded}"
    for sample in found["samples"]:
        yield from _sample(sample)


def _sample(sample: Description) -> Iterator[str]:
    rows = [("from", _source(source)) for source in sample["sources"]]
    rows += [(name, sample[name]) for name in _TEXTS if name in sample]
    if "masks" in sample:
        rows.append(("masks", "  ".join(f"{m['at']}:{m['shown']}->{m['label']}" for m in sample["masks"])))
    if "answer" in sample:
        rows.append(("answer", sample["answer"] or "none in this window"))
    rows += [(name, " ".join(map(str, values))) for name, values in sample["fields"].items()]
    yield from ("", f"Sample {sample['position']:,}, {len(sample['ids']):,} tokens")
    yield from (f"  {line}" for line in format_table(rows))


def _source(source: Description) -> str:
    if "documents" not in source:
        return source["name"]
    first, last = source["documents"]
    start, stop = source["tokens"]
    documents = f"document {first}" if first == last else f"documents {first} to {last}"
    return f"{source['name']}, {documents}, tokens {start:,} to {stop:,}"


def _checkpoint(found: Description) -> Iterator[str]:
    from raymega.config.load import dump_yaml

    rows = [("checkpoint", found["path"])]
    if "step" in found:
        layout = found["layout"]
        saved = datetime.fromtimestamp(found["time"], UTC)
        ranks = f"{found['ranks']} rank(s), tensor {layout['tensor']}, pipeline {layout['pipeline']}"
        rows += [
            ("step", f"{found['step']:,}, after {found['samples']:,} samples and {found['updates']:,} updates"),
            ("saved", f"{saved:%Y-%m-%d %H:%M:%S} UTC, by {ranks}"),
            ("size", f"{found['parameters']:,} parameters, {format_bytes(found['bytes'])} with the optimizer's state"),
            *((name, format_value(value)) for name, value in found["metrics"].items()),
        ]
        yield from dump_yaml({name: _set_values(section) for name, section in found["recipe"].items()}).split("\n")
    if found["kept_steps"]:
        rows.append(("the run keeps", "steps " + ", ".join(map(str, found["kept_steps"]))))
    rows.append(("integrity", f"DAMAGED: {found['damage']}" if found["damage"] else "every checksum holds"))
    yield from format_table(rows)


def _set_values(section: Description) -> Description:
    return {key: value for key, value in section.items() if value is not None}
