"""DeepSpeed BERT, with its three side files."""

import json

import pytest

from raymega.errors import UserError
from raymega.importers import deepspeed
from tests.importers.conversions import config_of, convert, found, settings

COMMAND = """\
deepspeed {launcher} run_pretraining.py --do_train --deepspeed --deepspeed_config conf/engine.json \\
  --config_file=conf/model.json --input_dir $DATA/hdf5_seq_len_64 --max_steps 200 {flags}
"""
MODEL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 99}
LANS = "--optimizer lans --use_lr_scheduler --warmup_proportion .1 --constant_proportion .2 --betas 0.8 0.9"


@pytest.fixture
def read(tmp_path):
    def read(engine, flags=LANS, launcher="--num_gpus 4"):
        if engine is not None:
            (tmp_path / "model.json").write_text(json.dumps(MODEL))
            (tmp_path / "engine.json").write_text(engine if isinstance(engine, str) else json.dumps(engine, indent=1))
        return convert(deepspeed, tmp_path / "job.sh", COMMAND.format(launcher=launcher, flags=flags))

    return read


def test_the_scripts_own_optimizer(read):
    conversion = read(
        {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}, f"{LANS} --steps_this_run 50"
    )
    config = config_of(conversion)
    assert (config.optim.warmup_steps, config.optim.hold_steps, config.optim.betas) == (20, 40, (0.8, 0.9))
    assert (config.train.global_batch, config.train.precision, config.optim.clip_grad) == (24, "fp32", 0)
    assert (config.model.style, config.data.seq_len, config.run.stop_at_step) == ("bert", 64, 50)
    assert config.data.paths[0].startswith("???") and found(conversion, "--max_seq_length is never used")


def test_the_optimizer_in_the_json(read):
    engine = {
        "train_batch_size": 30,
        "train_micro_batch_size_per_gpu": 4,
        "fp16": {"enabled": True, "initial_scale_power": 12},
        "optimizer": {"type": "Adam", "params": {"eps": 1e-6}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 2e-4, "total_num_steps": 150}},
        "novelty": 1,
    }
    conversion = read(engine, flags="")
    optim = config_of(conversion).optim
    assert (optim.kind, optim.lr, optim.decay_steps, optim.loss_scale.initial) == ("adamw", 2e-4, 150, 4096)
    assert "warmup_type" in settings(conversion, "unsupported") and "novelty" in settings(conversion, "not understood")
    assert found(conversion, "DeepSpeed refuses this batch")


def test_the_hostfile_gives_the_ranks(read, tmp_path):
    (tmp_path / "hosts").write_text("# rack 1\na slots=4\nb slots=2\n")
    assert config_of(read({"train_batch_size": 12}, launcher="--hostfile hosts")).cluster.workers == 6
    assert found(read({"train_batch_size": 12}, launcher="-H hosts --num_nodes 3 --num_gpus 2"), "lists 2")
    (tmp_path / "hosts").write_text("a slots=4\nb\n")
    with pytest.raises(UserError, match="hosts, line 2"):
        read({"train_batch_size": 12}, launcher="--hostfile hosts")


def test_missing_side_files_are_assumed(read):
    conversion = read(None)
    assert found(conversion, "model.json is missing") and "train.global_batch=" in settings(conversion, "assumed")


@pytest.mark.parametrize(
    ("engine", "message"),
    [("{\n,", "engine.json.*line 2"), ("[]", "not a JSON object"), ({"train_batch_size": "x"}, "engine.json, line 2")],
)
def test_a_damaged_side_file(read, engine, message):
    with pytest.raises(UserError, match=message):
        read(engine)
