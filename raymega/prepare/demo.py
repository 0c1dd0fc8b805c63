"""Demo data that needs no download: the language reference that ships with Python, and questions made up from it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare
from raymega.storage.paths import LocalPath, StoragePath

VOCAB_SIZE = 2000
_PARAGRAPHS = 6  # in a document
_ARTICLES = 100
_CONTEXT_WORDS = 30  # few, so that a large model scores the held-out questions quickly on a CPU


def demo_documents() -> list[str]:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n"))
    # Topics overlap, and a repeated paragraph would leak into validation. Tables and code are mostly punctuation.
    prose = [
        text for text in dict.fromkeys(paragraphs) if len(text) > 60 and sum(map(str.isalpha, text)) > 0.7 * len(text)
    ]
    return [" ".join(prose[start : start + _PARAGRAPHS]) for start in range(0, len(prose), _PARAGRAPHS)]


def prepare_demo_text(folder: StoragePath, sentences: bool) -> str:
    """Train a tokenizer and write shards in `folder`, unless they are there. Return their prefix."""
    name = "sentences" if sentences else "documents"
    if not (folder / f"{name}.idx").stat():
        with tempfile.TemporaryDirectory() as scratch:
            text = Path(scratch, "text.txt")
            out = Path(scratch, "out")
            text.write_text("\n".join(demo_documents()), encoding="utf-8")
            options = PrepareOptions(
                inputs=(str(text),),
                out=str((folder.path if isinstance(folder, LocalPath) else out) / name),
                train_tokenizer="wordpiece" if sentences else "bpe",
                vocab_size=VOCAB_SIZE,
                sentences=sentences,
                shuffle=True,
            )
            prepare(options)
            for file in sorted(filter(Path.is_file, out.rglob("*")), key=lambda file: file.suffix == ".idx"):
                (folder / str(file.relative_to(out))).write(file.read_bytes())
    return str(folder / name)


def write_demo_questions(folder: StoragePath) -> str:
    """Write a v1.1 file in `folder`, and return its path."""
    documents = [words for words in map(str.split, demo_documents()) if len(words) >= _CONTEXT_WORDS]
    articles = [_article(number, words[:_CONTEXT_WORDS]) for number, words in enumerate(documents[:_ARTICLES])]
    file = folder / "questions.json"
    file.write(json.dumps({"version": "1.1", "data": articles}).encode())
    return str(file)


def _article(number: int, words: list[str]) -> dict[str, Any]:
    questions = [
        {
            "id": f"demo-{number}-{first}",
            "question": f"What comes after {' '.join(words[first - 2 : first])}?",
            "answers": [{"text": " ".join(words[first : first + 2]), "answer_start": len(" ".join(words[:first])) + 1}],
        }
        for first in (2 + number % 12, 15 + number % 13)
    ]
    return {"title": f"Demo {number}", "paragraphs": [{"context": " ".join(words), "qas": questions}]}
