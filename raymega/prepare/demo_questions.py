"""Questions in SQuAD's format, made up from the demo text."""

import json
from typing import Any

from raymega.prepare.demo_text import demo_documents
from raymega.storage.paths import StoragePath

_ARTICLES = 100
_CONTEXT_WORDS = 30  # few, so that a large model scores the held-out questions quickly on a CPU


def write_demo_questions(folder: StoragePath) -> str:
    """Write a v1.1 file in `folder`, and return its path."""
    documents = [words for text in demo_documents() if len(words := text.split()) >= _CONTEXT_WORDS]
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
