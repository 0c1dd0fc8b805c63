"""Schedules and loss scaling against Megatron's values, and AdamW against torch's."""

import pytest
import torch

from raymega.config.schema import LossScaleConfig, OptimConfig
from raymega.engine.engine import Engine
from raymega.optim.scaling import LossScale
from raymega.optim.schedule import learning_rate
from raymega.parallel.mesh import Mesh
from tests.shared import golden
from tests.tiny import tiny_job

MEGATRON_BERT = OptimConfig(lr=1e-4, min_lr=1e-5, warmup_steps=9900, decay_steps=990_000)


def test_rates_that_megatron_core_0_5_gives():
    for update, rate in [(1, 0.0), (4951, 5e-05), (9901, 1e-4), (20000, 9.907263544536271e-05)]:
        assert learning_rate(MEGATRON_BERT, update - 1, 20_000) == pytest.approx(rate, rel=1e-9, abs=1e-18)


def test_every_megatron_schedule():
    data = golden("lr.json")
    gpt = {"lr": 1.5e-4, "min_lr": 1e-5, "schedule": "cosine"}
    cases = [
        (MEGATRON_BERT, 20_000, [(k - 1, lr) for k, lr in data["seed000"]["update_and_lr"]]),
        (OptimConfig(**gpt, warmup_steps=1), 100, data["seed001"]["samples_seen_and_lr"]),
        (
            OptimConfig(**gpt, warmup_steps=10),
            1000,
            [(k - 1, lr) for k, lr in data["seed001_with_128000_samples"]["update_and_lr"]],
        ),
    ]
    for name, points in data["megatron_styles"]["samples_seen_and_lr"].items():
        style = {"schedule": name.replace("-square-root", "_sqrt")}
        if name.startswith("WSD"):
            style = {"schedule": "wsd", "wsd_style": name[4:], "wsd_decay_steps": 200}
        cases.append((OptimConfig(lr=1e-3, min_lr=1e-5, warmup_steps=100, **style), 1000, points))
    for optim, steps, points in cases:
        for done, rate in points:
            assert learning_rate(optim, done, steps) == pytest.approx(rate, rel=1e-9, abs=1e-18), (optim, done)


def test_the_loss_scale_follows_megatron():
    data = golden("loss_scale.json")
    config = LossScaleConfig(**{key: data[key] for key in ("initial", "minimum", "window", "hysteresis")})
    scale = LossScale.initial(config)
    assert [(scale := scale.after(bool(flag), config)).value for flag in data["overflow"]] == data[
        "scale_after_each_step"
    ]


def test_updates_equal_torch_adamw_after_clipping(corpus):
    job = tiny_job(corpus, optim__clip_grad=0.5, optim__weight_decay=0.1, optim__betas=[0.8, 0.95])
    engine = Engine(job, Mesh())
    engine.initialise()
    twins = {shard.name: shard.weight.clone().requires_grad_() for shard in engine.shards}
    plain = [twin for name, twin in twins.items() if "norm" in name or name.endswith("bias")]
    decayed = [twin for twin in twins.values() if not any(twin is other for other in plain)]
    groups = [{"params": plain, "weight_decay": 0}, {"params": decayed, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.95), foreach=False)
    for step in range(3):
        measured = engine.forward_backward(
            engine.splitter.load(job.data.train, range(8 * step, 8 * step + 8)), scale=4.0
        )
        for shard in engine.shards:
            twins[shard.name].grad = shard.grad / 4
        assert torch.nn.utils.clip_grad_norm_(twins.values(), 0.5) > 0.5
        optimizer.step()
        engine.update(0.01, step + 1, measured.grad_norm, scale=4.0)
    torch.testing.assert_close({shard.name: shard.weight for shard in engine.shards}, twins, rtol=0, atol=1e-12)
