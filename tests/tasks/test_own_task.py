"""experiments/classification.py: a task from outside the package."""

import runpy

import pytest
import torch

import raymega
from raymega.toolkit import read_weights
from tests.processes import REPOSITORY
from tests.ranks import on_ranks
from tests.tiny import VOCAB_SIZE, column, events

SCRIPT = str(REPOSITORY / "experiments/classification.py")


@pytest.fixture(scope="module")
def pretrained(corpus, tmp_path_factory):
    import transformers

    folder, shape = tmp_path_factory.mktemp("bert"), {"num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=VOCAB_SIZE, hidden_size=16, intermediate_size=32, **shape)
    transformers.BertModel(config).double().save_pretrained(folder)
    (folder / "vocab.txt").write_bytes((corpus / "vocab.txt").read_bytes())
    return folder


@pytest.fixture
def overrides(corpus, pretrained, tmp_path):
    lines = [line[:40] for line in (corpus / "text.txt").read_text().splitlines()[:21]]
    rows = [f"{('no', 'yes')[line < 'M']};{line}" for line in lines]
    (file := tmp_path / "rows.csv").write_text("\r\n".join(["Reviews", "Label;Text", *rows]), encoding="utf-16")
    settings = {"data.paths": str(file), "data.eval_paths": str(file), "model.init_from": str(pretrained)}
    settings |= {"train": {"steps": 8, "global_batch": 5, "precision": "fp64"}, "optim.lr": 3e-4}
    return settings | {"task.options.labels": ["no", "yes"], "run.dir": str(tmp_path / "run"), "run.mlflow": False}


def script():
    names = runpy.run_path(SCRIPT)
    return names["CONFIG"], names["Classification"]()


def train(overrides):
    config, task = script()
    return raymega.train(config, overrides, task=task)


@pytest.mark.slow
def test_it_resumes_in_any_layout_and_on_ray_with_the_curve_of_one_process(overrides, ray_cluster):
    on_ranks(3, train, overrides | {"run.stop_at_step": 2})
    on_ranks(4, train, overrides | {"run.stop_at_step": 5, "layout": {"tensor": 2, "pipeline": 2}})
    summary = train(overrides | {"cluster.workers": [1, 2]})
    alone, task = on_ranks(1, train, overrides | {"run.dir": summary.dir + "-alone"})[0], script()[1]
    assert column(summary.dir) == pytest.approx(column(alone.dir), abs=1e-9, rel=0)
    assert [start["workers"] for start in events(summary.dir, "start")] == [3, 4, 2]
    assert raymega.inspect(summary.dir, step=3, task=task)["samples"][0]["sources"][0]["name"].count(".csv, line ")
    for refused in (
        raymega.evaluate,
        lambda run: raymega.inspect(run, step=1),
        lambda run: raymega.export(run, run + "x"),
    ):
        with pytest.raises(raymega.UserError, match=r"task=|head of your own"):
            refused(summary.dir)


def test_its_loss_and_accuracy_are_those_of_transformers(overrides, pretrained):
    import transformers  # not at the top, which every rank imports

    summary = on_ranks(1, train, overrides | {"optim.lr": 0})[0]
    weights, tokenizer = read_weights(summary.dir), transformers.BertTokenizer.from_pretrained(pretrained)
    model = transformers.BertForSequenceClassification.from_pretrained(pretrained).double().eval()
    model.classifier.load_state_dict({key: torch.tensor(weights[f"head.classes.{key}"]) for key in ("weight", "bias")})
    with open(overrides["data.paths"], encoding="utf-16") as file:
        rows = [line.split(";") for line in file.read().splitlines()[2:]]
    labels = torch.tensor([int(label == "yes") for label, _ in rows])
    output = model(**tokenizer([text for _, text in rows], padding=True, return_tensors="pt"), labels=labels)
    assert summary.metrics["valid_loss"] == pytest.approx(output.loss.item(), abs=1e-9)
    assert summary.metrics["accuracy"] == pytest.approx(
        100 * (output.logits.argmax(1) == labels).double().mean().item()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"task.options.label": 1}, "did you mean task.options.labels"), ({"task.options.labels": ["a"]}, "line 3: ")],
)
def test_its_mistakes_are_found_before_any_worker(overrides, change, message):
    with pytest.raises(raymega.UserError, match=message):
        train(overrides | change)
