"""Megatron GPT: 32 layers, hidden 2048, 1.7B parameters, in fp16 on two tensor-parallel GPUs.

    python experiments/megatron_gpt.py data.paths=blog_text_document data.tokenizer=gpt2-vocab.json train.steps=1000

The original asks for 100 samples in batches of 128, which is no step at all: so give train.steps.
"""

from raymega import run_experiment
from raymega.config.schema import (
    ClusterConfig,
    Config,
    DataConfig,
    GptTask,
    LayoutConfig,
    LossScaleConfig,
    ModelConfig,
    OptimConfig,
    RunConfig,
    TrainConfig,
)

CONFIG = Config(
    task=GptTask(),
    model=ModelConfig(
        num_layers=32, hidden_size=2048, num_heads=32, max_positions=1024, dropout=0.1, attention_dropout=0.1
    ),
    data=DataConfig(seq_len=1024, split="949,50,1"),
    optim=OptimConfig(
        lr=1.5e-4, min_lr=1e-5, schedule="cosine", warmup_steps=1 / 128, loss_scale=LossScaleConfig(initial=2**32)
    ),
    train=TrainConfig(steps=0, global_batch=128, precision="fp16"),
    layout=LayoutConfig(tensor=2, micro_batch=16, recompute="full"),
    cluster=ClusterConfig(workers=2),
    run=RunConfig(dir="runs/megatron-gpt", checkpoint_every=100, eval_every=200, eval_samples=1280, log_every=10),
)

if __name__ == "__main__":
    run_experiment(CONFIG)
