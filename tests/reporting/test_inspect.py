"""`raymega inspect`, against what runs really trained on and what the source files say."""

import json
import shutil
from dataclasses import replace

import pytest

import raymega
from raymega.config.load import dump_config
from raymega.data.indexed import Shard
from raymega.tasks.task import Bert
from tests.commands import raymega_command
from tests.hdf5_shards import write_hdf5_shards
from tests.ranks import train_on_ranks
from tests.tasks.questions import made_up, squad_config
from tests.tiny import column, tiny_config, write_corpus


class Witness(Bert):
    """Writes down the ids of each batch that reaches the model."""

    def head(self, model, tensor, kernels):
        def note(head, arguments):
            inputs = arguments[2]
            with open("seen.jsonl", "a") as file:
                print(json.dumps(inputs.ids[: inputs.rows.offsets[-1]].tolist()), file=file)

        head = super().head(model, tensor, kernels)
        head.register_forward_pre_hook(note)
        return head

    def load(self, config):
        return replace(super().load(config), valid=None)


def test_each_step_is_what_the_model_saw_through_a_new_blend_a_new_batch_and_a_branch(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [str(corpus / "sentences"), str(write_corpus(tmp_path / "other", seed=1) / "sentences")]
    base = tiny_config(corpus, "bert", "run", data__paths=paths, data__weights=[1, 3], train__steps=9)
    second = {"data.weights": [5, 1], "train.global_batch": 3}
    branch = {"run.dir": "branch", "run.branch_from": "run", "data.weights": [1, 1], "train.global_batch": 5}
    for changes in ({"run.stop_at_step": 3}, second | {"run.stop_at_step": 5, "run.accept_changes": True}):
        train_on_ranks(1, raymega.load_config(base, changes), task=Witness(True))
    train_on_ranks(1, raymega.load_config(base, branch | {"run.stop_at_step": 7}), task=Witness(True))
    shown = [raymega.inspect("branch", step=step) for step in range(1, 10)]  # the last two are still to come
    train_on_ranks(1, raymega.load_config(base, branch), task=Witness(True))

    seen = list(map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines()))
    assert [[token for sample in step["samples"] for token in sample["ids"]] for step in shown] == seen
    assert [step.get("loss") for step in shown] == [*column("branch")[:7], None, None]


@pytest.mark.parametrize("kind", ["bert", "gpt", "ul2"])
def test_the_sources_are_the_lines_that_hold_the_text(corpus, tmp_path, kind):
    (job := tmp_path / "job.yaml").write_text(dump_config(tiny_config(corpus, kind, train__steps=10**12)))
    lines = (corpus / "text.txt").read_text().lower().replace(" ", "").splitlines()
    samples = raymega_command("inspect", job, "--step", 10**12, "--json").json["samples"]
    assert samples[0]["position"] == 8 * (10**12 - 1)
    for sample in samples:
        for source in sample["sources"]:
            (first, last), (start, stop) = source["documents"], source["tokens"]
            shard = Shard(source["name"])
            ids = shard.tokens[start : stop + 1].tolist()
            bounds = [shard.start(shard.document_index.item(number)) for number in (first, first + 1, last, last + 1)]
            assert bounds[0] <= start < bounds[1] and bounds[2] <= stop < bounds[3]
            assert set(ids) <= {*sample["ids"], *sample["labels"]}
        if kind == "bert":
            for segment in sample["original"].removeprefix("[CLS]").split("[SEP]"):
                assert segment.replace(" ", "").replace("##", "") in lines[first]
            assert sample["input"].count("[MASK]") == sum(mask["shown"] == "[MASK]" for mask in sample["masks"])
    assert {"bert": "masks", "gpt": "input", "ul2": "target"}[kind] in raymega_command("inspect", job).out


def test_questions_and_premasked_rows_are_named(corpus, tmp_path):
    (job := tmp_path / "job.yaml").write_text(dump_config(squad_config(tmp_path, made_up(tmp_path / "q.json"))))
    file = json.loads((tmp_path / "q.json").read_text())
    answers = {q["id"]: q["answers"][0]["text"] for a in file["data"] for p in a["paragraphs"] for q in p["qas"]}
    answered = [sample for sample in raymega.inspect(job, ["train.global_batch=20"])["samples"] if sample["answer"]]
    assert answered and all(answers[s["sources"][0]["name"].split()[1][:-1]] == s["answer"] for s in answered)
    size = write_hdf5_shards(corpus / "sentences", tmp_path / "h5")
    job.write_text(dump_config(tiny_config(corpus, data__paths=str(tmp_path / "h5"), model__vocab_size=size)))
    assert ".hdf5, row " in raymega_command("inspect", job).out


def test_a_corpus_is_counted_and_decoded_with_or_without_its_tokenizer(corpus, tmp_path):
    lines, found = (corpus / "text.txt").read_text().splitlines(), raymega.inspect(corpus / "documents")
    lengths = Shard(str(corpus / "documents")).sizes
    assert (found["documents"], found["tokens"], found["document_tokens"]["max"]) == (60, lengths.sum(), lengths.max())
    assert raymega.inspect(corpus / "documents", document=17)["text"] == lines[17] + "<|endoftext|>"
    for suffix in (".bin", ".idx"):
        shutil.copy(corpus / f"sentences{suffix}", tmp_path / f"old{suffix}")
    assert "add data.tokenizer" in raymega_command("inspect", tmp_path / "old").out
    assert "[MASK]" in raymega_command("inspect", tmp_path / "old.bin", f"data.tokenizer={corpus}/vocab.txt").out


def test_a_corpus_cannot_steer_the_terminal(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYMEGA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text("ba \x1b[2J bel\n")
    shown = raymega_command("inspect", tmp_path / "a.txt", f"data.tokenizer={corpus}/documents.tokenizer").out
    assert "\\x1b[2J" in shown and "\x1b" not in shown


def test_a_checkpoint_shows_its_recipe_and_a_flipped_bit(corpus, tmp_path):
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, train__steps=2))
    found = raymega_command("inspect", tmp_path, "--json").json
    assert (found["step"], found["samples"], found["recipe"]["optim"]["lr"], found["damage"]) == (2, 16, 3e-3, None)
    assert found["parameters"] == raymega.plan(tmp_path / "config.yaml").parameters
    (file,) = tmp_path.glob("checkpoints/*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    done = raymega_command("inspect", file.parent)
    assert done.status == 1 and "DAMAGED" in done.out and file.name in done.out
    with pytest.raises(raymega.UserError, match="not what the run trained on"):
        raymega.inspect(tmp_path, [f"data.paths={corpus}/sentences"], step=1)
