"""The span head, on any layout, and the presets that train it."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from raymega.cli import script
from raymega.engine.engine import Engine
from raymega.job.job import plan_job
from raymega.parallel.mesh import Mesh
from tests.gradients import assert_same_step, gradients
from tests.model.test_transformers import NAMES
from tests.ranks import train_on_ranks
from tests.tasks.questions import made_up, squad_config
from tests.tiny import column

EXPERIMENT = str(Path(__file__).parents[2] / "experiments/squad.py")


def their_name(name):
    names = NAMES["bert"] | {r"head\.span": "qa_outputs"}
    pattern = next(pattern for pattern in names if re.match(pattern, name))
    return re.sub(pattern, names[pattern], name, count=1)


def test_loss_and_gradients_match_transformers(tmp_path):
    job = plan_job(squad_config(tmp_path, made_up(tmp_path / "q.json"), model__dropout=0, model__attention_dropout=0))
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = hf.BertConfig(vocab_size=job.arch.vocab_size, max_position_embeddings=24, **shape)
    engine, theirs = Engine(job, Mesh()), hf.BertForQuestionAnswering(config).double().eval()
    generator, weights = torch.Generator().manual_seed(0), dict(theirs.named_parameters())
    assert {their_name(shard.name) for shard in engine.shards} == set(weights)
    with torch.no_grad():
        for shard in engine.shards:
            ours = shard.slice_of(shard.weight).data.normal_(shard.spec.mean, 0.15, generator=generator)
            weights[their_name(shard.name)].copy_(ours)
    samples = job.data.train.samples(range(8))
    assert len({len(sample.ids) for sample in samples}) > 1

    measured = engine.forward_backward(engine.splitter.load(job.data.train, range(8)))
    losses = []
    for sample in samples:  # one at a time, since transformers' softmax would take in the padding
        ids, types = (torch.as_tensor(values).long()[None] for values in (sample.ids, sample.types))
        start, end = torch.as_tensor(sample.fields["span"]).T
        losses.append(theirs(ids, token_type_ids=types, start_positions=start, end_positions=end).loss)
    (loss := torch.stack(losses).mean()).backward()

    assert measured.loss == pytest.approx(loss.item(), abs=1e-9)
    for shard in engine.shards:
        expected = weights[their_name(shard.name)].grad
        torch.testing.assert_close(shard.slice_of(shard.grad).data, expected, rtol=0, atol=1e-9)


def test_a_step_is_the_same_on_any_layout(tmp_path):
    def job(**layout):
        return plan_job(squad_config(tmp_path, made_up(tmp_path / "q.json"), train__global_batch=7, **layout))

    whole = gradients(job())
    assert_same_step(whole, gradients(job(layout__micro_batch=3)), 1e-9)
    assert_same_step(whole, gradients(job(layout__tensor=2, layout__micro_batch=1), size=4), 1e-9)


def test_every_question_is_scored_once_and_alike_on_1_and_3_workers(tmp_path):
    file, outcomes = made_up(tmp_path / "q.json"), []
    for size in (1, 3):
        folder = tmp_path / f"run{size}"
        train_on_ranks(size, squad_config(tmp_path, file, run_dir=folder, train__steps=3, layout__micro_batch=2))
        predictions = json.loads((folder / "predictions.json").read_text())
        outcomes.append((predictions, column(folder, "exact_match"), column(folder, "f1")))
    assert outcomes[0] == outcomes[1]
    assert list(predictions) == re.findall(r'"id": "(.*?)"', file.read_text())
    assert 0 < outcomes[0][2][0] < 100


def test_the_presets_have_their_batches_and_optimizers():
    presets = runpy.run_path(EXPERIMENT)["PRESETS"].values()
    assert [config.train.global_batch for config in presets] == [256, 128, 256, 128, 80, 32]
    for config in presets:
        optim = config.optim
        if config.train.precision == "fp16":
            assert (optim.kind, optim.eps, optim.bias_correction, optim.step_offset) == ("adamw", 1e-8, False, 1)
        else:
            assert (optim.kind, optim.eps, optim.step_offset) == ("bertadam", 1e-6, 0)


def test_without_data_a_preset_makes_a_trial_on_the_demo_text(tmp_path, monkeypatch, capsys):
    jobs = []
    monkeypatch.setattr(script, "train", lambda config, task: jobs.append(plan_job(config)))
    monkeypatch.setattr(sys, "argv", ["", f"run.dir={tmp_path}", "--preset", "dgx1_8gpu_fp32"])
    runpy.run_path(EXPERIMENT, run_name="__main__")
    assert "No data.paths was given" in capsys.readouterr().out
    assert (jobs[0].steps, jobs[0].config.optim.kind, len(jobs[0].data.valid.questions)) == (3, "bertadam", 10)
    monkeypatch.setattr(sys, "argv", ["", "--preset=dgx9"])
    with pytest.raises(SystemExit):
        runpy.run_path(EXPERIMENT, run_name="__main__")
    assert "not dgx9" in capsys.readouterr().err
