"""BERT-large (24 layers, hidden 1024) in Megatron's pre-norm form, on every GPU of the cluster.

ray job submit -- python experiments/bert_large.py data.paths=/data/wiki_text_sentence run.dir=/shared/bert-large
"""

from raymega import run_experiment
from raymega.config.schema import BertTask, Config, DataConfig, ModelConfig, OptimConfig, RunConfig, TrainConfig

CONFIG = Config(
    task=BertTask(),
    model=ModelConfig(num_layers=24, hidden_size=1024, num_heads=16, max_positions=512),
    data=DataConfig(seq_len=512),
    optim=OptimConfig(lr=1e-4, min_lr=1e-5, warmup_steps=10_000),
    train=TrainConfig(steps=1_000_000, global_batch=256, precision="bf16"),
    run=RunConfig(dir="runs/bert-large", checkpoint_every=5000, eval_every=1000, eval_samples=2560, log_every=100),
)

if __name__ == "__main__":
    run_experiment(CONFIG)
