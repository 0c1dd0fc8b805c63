"""Rules that span several settings."""

import math
import re

from raymega.config.architecture import Architecture
from raymega.config.schema import ClusterConfig, Config, OptimConfig
from raymega.errors import ConfigError


def check(config: Config) -> None:
    """Raise `ConfigError` unless the settings agree with each other. Reads no file."""
    if not config.data.paths:
        raise ConfigError("data.paths is not set; make shards with `raymega prepare`, then give their prefix")
    model = Architecture.of(config, vocab_size=1)
    _check_model(model, config.data.seq_len)
    _check_layout(config, model)
    _check_optim(config.optim)
    _check_notices(config.cluster)


def _check_model(model: Architecture, seq_len: int) -> None:
    if model.num_heads % model.num_kv_heads:
        raise ConfigError(
            f"model.num_kv_heads={model.num_kv_heads} does not divide model.num_heads={model.num_heads}; "
            f"use one of {divisors(model.num_heads)}"
        )
    if model.max_positions is not None and model.max_positions < seq_len:
        raise ConfigError(
            f"data.seq_len={seq_len} is above model.max_positions={model.max_positions}; lower it, or raise that"
        )
    if model.positions == "rotary" and model.head_size % 2:
        raise ConfigError(f"rotary positions need an even head size, not {model.head_size}; set model.head_size")
    if model.positions != "rotary" and model.rotary_base is not None:
        raise ConfigError("model.rotary_base has no effect here; remove it, or set model.positions=rotary")


def _check_layout(config: Config, model: Architecture) -> None:
    tensor = config.layout.tensor
    for key in ("num_heads", "num_kv_heads", "ffn_size"):
        if getattr(model, key) % tensor:
            raise ConfigError(
                f"layout.tensor={tensor} does not divide model.{key}={getattr(model, key)}; "
                f"use one of {divisors(math.gcd(model.num_kv_heads, model.ffn_size))}"
            )
    workers = config.cluster.workers
    if isinstance(workers, int) and workers % tensor:
        raise ConfigError(
            f"cluster.workers={workers} is not a multiple of layout.tensor={tensor}; "
            f"set cluster.workers={tensor * math.ceil(workers / tensor)}"
        )
    if isinstance(workers, tuple) and workers[0] > workers[1]:
        raise ConfigError(f"cluster.workers={list(workers)} has its minimum above its maximum; write [min, max]")
    if isinstance(workers, tuple) and workers[1] // tensor * tensor < workers[0]:
        raise ConfigError(f"cluster.workers={list(workers)} holds no multiple of layout.tensor={tensor}; widen it")


def _check_optim(optim: OptimConfig) -> None:
    if optim.min_lr > optim.lr > 0:
        raise ConfigError(f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}; lower optim.min_lr")
    if optim.schedule == "wsd" and optim.wsd_decay_steps is None:
        raise ConfigError("optim.schedule=wsd needs optim.wsd_decay_steps, the length of its final decay")
    if optim.schedule != "wsd" and optim.wsd_decay_steps is not None:
        raise ConfigError("optim.wsd_decay_steps has no effect here; remove it, or set optim.schedule=wsd")
    if optim.loss_scale.minimum > optim.loss_scale.initial:
        raise ConfigError("optim.loss_scale.minimum is above optim.loss_scale.initial; lower the minimum")


def _check_notices(cluster: ClusterConfig) -> None:
    if cluster.metadata_url is None:
        return
    if cluster.preemption_notices == "none":
        raise ConfigError("cluster.metadata_url has no effect here; remove it, or set cluster.preemption_notices")
    if not re.fullmatch(r"http://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", cluster.metadata_url):
        raise ConfigError(f"cluster.metadata_url={cluster.metadata_url} is not http://HOST or http://HOST:PORT")


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
