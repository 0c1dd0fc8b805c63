"""A peer as a timed trainer. `trainers.py` starts it.

A step is forward, backward, clipping and fused AdamW. Its batch is already on the device, and it logs nothing.
"""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from transformers_peer import StockLoss, TunedLoss, build_model, stock_batch, tuned_batch
from turns import Gate, Spec

from raymega.config.architecture import Architecture
from raymega.integers import split_evenly

_GPU_ROW_MULTIPLE = 16  # CUDA's fused attention copies a mask whose rows are not aligned


def stock(config, arch, device):
    return _plain_step(StockLoss(_model(config, arch, device)), config, device)


def tuned(config, arch, device):
    return _plain_step(_tuned_loss(config, arch, device), config, device)


def ddp(config, arch, device):
    loss = torch.nn.parallel.DistributedDataParallel(_tuned_loss(config, arch, device), gradient_as_bucket_view=True)
    return _plain_step(loss, config, device)


def deepspeed(config, arch, device):
    """ZeRO-1 around the tuned peer."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    loss = _tuned_loss(config, arch, device)
    settings = {
        "train_micro_batch_size_per_gpu": config.layout.micro_batch,
        "zero_optimization": {"stage": 1},
        "gradient_clipping": config.optim.clip_grad,
    }
    deepspeed.init_distributed(dist.get_backend())
    engine, *_ = deepspeed.initialize(model=loss, optimizer=_adamw(loss, config), config=settings)

    def step(batch):
        value = engine(batch)
        engine.forward_backward(value)
        engine.step()
        return value.item()

    return step


def megatron(config, arch, device):
    """megatron-core's GPT, split over the tensor group. On a CPU it needs two of its CUDA calls replaced."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    size, length = config.layout.tensor, config.data.seq_len
    parallel_state.initialize_model_parallel(size, 1)
    if device.type == "cpu":
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    else:
        tensor_parallel.model_parallel_cuda_manual_seed(config.train.seed)
    settings = TransformerConfig(
        num_layers=arch.num_layers,
        hidden_size=arch.hidden_size,
        num_attention_heads=arch.num_heads,
        ffn_hidden_size=arch.ffn_size,
        hidden_dropout=arch.dropout,
        attention_dropout=arch.attention_dropout,
        tensor_model_parallel_size=size,
        use_cpu_initialization=True,
    )
    vocab_size = -(-arch.vocab_size // (128 * size)) * 128 * size
    model = GPTModel(settings, get_gpt_layer_local_spec(), vocab_size, length, share_embeddings_and_output_weights=True)
    positions = torch.arange(length, device=device).expand(config.layout.micro_batch, length)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.to(device)

        def forward(self, batch):
            return self.model(batch["input_ids"], positions, future, labels=batch["labels"]).mean()

    return _plain_step(Loss(), config, device)


PEERS = {"stock": stock, "tuned": tuned, "ddp": ddp, "deepspeed": deepspeed, "megatron": megatron}


def _model(config, arch, device):
    with device:
        return build_model(config.task.kind, arch)


def _tuned_loss(config, arch, device):
    compiled = device.type == "cuda" if config.layout.compile == "auto" else config.layout.compile
    return TunedLoss(config.task.kind, _model(config, arch, device), compiled)


def _adamw(module, config):
    return torch.optim.AdamW(module.parameters(), config.optim.lr, weight_decay=config.optim.weight_decay, fused=True)


def _plain_step(loss, config, device):
    optimizer = _adamw(loss, config)

    def step(batch):
        # Weights stay in fp32, as raymega's do.
        with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
            value = loss(batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), config.optim.clip_grad, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def _batches(peer, config, data, device):
    """Yield this rank's part of the samples that raymega takes in each step."""
    size, layout = config.train.global_batch, config.layout
    replica = int(os.environ["RANK"]) // layout.tensor
    for start in range(0, size * config.train.steps, size):
        indices = split_evenly(range(start, start + size), config.cluster.workers // layout.tensor)[replica]
        if peer == "stock":
            batch = stock_batch(config.task.kind, data.samples(indices), config.data.seq_len)
        else:
            multiple = _GPU_ROW_MULTIPLE if device.type == "cuda" else 1
            batch = tuned_batch(config.task.kind, data.samples(indices), multiple)
        yield {name: tensor.to(device) for name, tensor in batch.items()}


def main(spec):
    config, task = spec.load()
    torch.set_num_threads(config.cluster.threads_per_worker)
    torch.manual_seed(config.train.seed)
    device = torch.device("cpu")
    if config.cluster.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if config.cluster.workers > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    batches = list(_batches(spec.kind, config, task.load(config).train, device))
    step = PEERS[spec.kind](config, Architecture.of(config, config.model.vocab_size), device)
    gate = Gate(spec, device)
    for batch in batches:
        gate()
        step(batch)


if __name__ == "__main__":
    main(Spec(**json.loads(sys.argv[1])))
