"""Small SQuAD files, and jobs on them."""

import json
import random

from tests.tiny import tiny_config

WORDS = [a + b for a in "bdklmnprst" for b in ("a", "el", "io")]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"?.,()東京タワー", "##s", "cafe", "istanbul"]


def question(name, context, answer, start=None, text="ba del?"):
    """`answer=None` makes it unanswerable."""
    if answer is None:
        return {"id": name, "question": text, "answers": [], "is_impossible": True}
    start = context.index(answer) if start is None else start
    return {"id": name, "question": text, "answers": [{"text": answer, "answer_start": start}]}


def write_squad(file, *articles):
    """Each article maps contexts to their questions."""
    data = [{"paragraphs": [{"context": c, "qas": qas} for c, qas in article.items()]} for article in articles]
    file.write_text(json.dumps({"data": data}))
    return file


def made_up(file, num_articles=4, seed=0):
    """Articles of two paragraphs of two questions, some of which need several windows."""
    rng, articles = random.Random(seed), [{} for _ in range(num_articles)]
    for number in range(2 * num_articles):
        words = rng.sample(WORDS, rng.randint(6, 30))
        context = " ".join(words)
        articles[number // 2][context] = [
            question(f"q{number}-{at}", context, " ".join(words[at : at + 2]), text=f"{words[at - 1]}?")
            for at in rng.sample(range(1, len(words)), 2)
        ]
    return write_squad(file, *articles)


def squad_config(folder, file, **overrides):
    """Train and evaluate on one file."""
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY), encoding="utf-8")
    settings = {"data__paths": str(file), "data__eval_paths": str(file), "data__tokenizer": str(folder / "vocab.txt")}
    settings |= {"data__split": "949,50,1", "task__stride": 8, "run__eval_samples": 256}
    return tiny_config(folder, "squad", **settings | overrides)
