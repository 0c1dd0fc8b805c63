"""Megatron BERT: 12 layers, hidden 1024, 185M parameters, in fp16 on one GPU.

    python experiments/megatron_bert.py data.paths=europarl_text_sentence data.tokenizer=bert-large-uncased-vocab.txt

The warm-up is 1% of a 990,000-step decay, which is half of this 20,000-step run.
"""

from raymega import run_experiment
from raymega.config.schema import (
    BertTask,
    ClusterConfig,
    Config,
    DataConfig,
    LayoutConfig,
    LossScaleConfig,
    ModelConfig,
    OptimConfig,
    RunConfig,
    TrainConfig,
)

CONFIG = Config(
    task=BertTask(),
    model=ModelConfig(
        num_layers=12, hidden_size=1024, num_heads=16, max_positions=512, dropout=0.1, attention_dropout=0.1
    ),
    data=DataConfig(seq_len=512, split="949,50,1", lowercase=True),
    optim=OptimConfig(
        lr=1e-4, min_lr=1e-5, warmup_steps=9900, decay_steps=990_000, loss_scale=LossScaleConfig(initial=2**32)
    ),
    train=TrainConfig(steps=20_000, global_batch=8, precision="fp16"),
    layout=LayoutConfig(micro_batch=4),
    cluster=ClusterConfig(workers=1),
    run=RunConfig(dir="runs/megatron-bert", checkpoint_every=500, eval_every=500, eval_samples=80, log_every=100),
)

if __name__ == "__main__":
    run_experiment(CONFIG)
