"""`preset: fast`: the recipe that it gives for a task, a width and a batch. docs/fast.md has the measurements.

A run resumes from the file that began it only while these rules give the values that it stored. A better recipe
therefore needs a new name, or a stored version as `data.token_rules` has. tests/compat pins the values.
"""

import math
from collections.abc import Collection
from typing import Any

from raymega.config.architecture import Architecture
from raymega.config.schema import Config
from raymega.config.styles import STYLES

Settings = dict[str, Any]  # by dotted key

_STYLES = {"gpt": "qwen3", "bert": "modernbert", "t5": "ul2", "ul2": "ul2"}
_BASE_WIDTH = 128  # the factors of the rates are stated for this width
_FULL_RATE_TOKENS = 2048  # in a step. A larger batch keeps this one's rate, which is already that of published runs.
_COSTLY_ITERATIONS = 64  # with fewer tokens in a step than this many widths, five iterations cost about a tenth of it


def obstacle(config: Config) -> str | None:
    """Say why the preset has no recipe for this job, if it has none."""
    if config.task.kind not in _STYLES:
        return f"preset=fast has recipes for {', '.join(_STYLES)}, not for {config.task.kind}; remove it"
    if config.model.init_from is not None:
        return "preset=fast trains from scratch, at rates that would wreck the weights of model.init_from; remove one"
    if config.optim.kind not in ("muon", "adamw"):
        return f"preset=fast has rates for muon and adamw, not for optim.kind={config.optim.kind}; remove one"
    return None


def block_settings(config: Config, written: Collection[str]) -> Settings:
    """Return what decides the architecture. A style that the user names is left as it is."""
    settings: Settings = {"model.dropout": 0.0, "model.attention_dropout": 0.0}
    if "model.style" in written:
        return settings
    style = _STYLES[config.task.kind]
    if "task.sentence_task" in written and getattr(config.task, "sentence_task", "none") != "none":
        style = "megatron-bert"  # ModernBERT has neither segments nor a sentence head
    settings["model.style"] = style
    if style == "modernbert":
        settings["task.sentence_task"] = "none"
        settings["model.window"] = min(STYLES[style]["window"], max(3, config.data.seq_len // 8 + 1))
    elif style == "qwen3" and (config.model.positions or STYLES[style]["positions"]) == "rotary":
        settings["model.rotary_base"] = 10_000.0
    elif style == "ul2":
        settings["model.tied_head"] = False
    return settings


def training_settings(config: Config, written: Collection[str]) -> Settings:
    """Return the rest, for a config that already has its `block_settings`."""
    arch = Architecture.of(config, vocab_size=1)
    settings = _initialisation(config, arch) | _rates(config, arch) | _schedule(config, written)
    settings |= {"optim.betas": [0.8, 0.95], "optim.eps": 1e-10}
    if "optim.kind" in written and config.optim.kind == "adamw":
        settings["optim.lr_factors.matrix"] = _rounded(0.1 * _BASE_WIDTH / arch.hidden_size)
        if "optim.warmup_steps" not in written:
            settings["optim.warmup_fraction"] = 0.05
    else:
        settings |= _muon(config, arch, written)
    if config.task.kind == "bert":
        settings |= {"task.mask_prob": 0.4, "task.eval_mask_prob": 0.15}
    return settings


def peak_rate(config: Config) -> float:
    tokens = min(_FULL_RATE_TOKENS, config.train.global_batch * config.data.seq_len)
    return _rounded((0.02 if config.task.kind == "bert" else 0.04) * math.sqrt(tokens / _FULL_RATE_TOKENS))


def _initialisation(config: Config, arch: Architecture) -> Settings:
    settings: Settings = {"model.init_std": _rounded(0.6 / math.sqrt(arch.hidden_size))}
    if not arch.tied_head:  # a tied head this large would start with huge logits
        settings["model.embedding_init_std"] = 1.0
        can_start_at_zero = arch.norm_placement == "pre" and arch.embedding_residual and not config.model.scaled_init
        if can_start_at_zero and config.task.kind not in ("t5", "ul2"):  # which were measured to learn slower so
            settings["model.zero_init"] = True
    return settings


def _rates(config: Config, arch: Architecture) -> Settings:
    """The width is all in the factors, so that one `optim.lr` suits every width."""
    narrowness = _BASE_WIDTH / arch.hidden_size
    head = _rounded(0.28 * narrowness**0.5)
    large_embeddings = (config.model.embedding_init_std or 1.0) >= 0.25 and not arch.tied_head
    return {
        "optim.lr": peak_rate(config),
        "optim.lr_factors.matrix": _rounded(narrowness**0.25),
        "optim.lr_factors.embedding": 7.5 if large_embeddings else head,
        "optim.lr_factors.head": head,
        "optim.lr_factors.vector": 0.25,
    }


def _schedule(config: Config, written: Collection[str]) -> Settings:
    if "optim.schedule" in written and config.optim.schedule != "wsd":
        return {}
    settings: Settings = {"optim.schedule": "wsd", "optim.wsd_style": "linear"}
    if config.optim.wsd_decay_steps is None:
        settings["optim.wsd_decay_fraction"] = 0.5
    return settings


def _muon(config: Config, arch: Architecture, written: Collection[str]) -> Settings:
    spectral = "optim.muon.scale_mode" in written and config.optim.muon.scale_mode == "spectral"
    small_batch = config.train.global_batch * config.data.seq_len < _COSTLY_ITERATIONS * arch.hidden_size
    settings: Settings = {
        "optim.kind": "muon",
        "optim.muon.momentum": 0.9,
        "optim.muon.coefficients": "polar_express",
        "optim.muon.iterations": 3 if small_batch else 5,
        "optim.muon.scale_mode": "shape_scaling",
        "optim.muon.scale": _rounded(1 / math.sqrt(arch.hidden_size)) if spectral else 1.0,
    }
    if config.optim.warmup_fraction is None:
        settings["optim.warmup_steps"] = 0
    return settings


def _rounded(value: float) -> float:
    """To three digits, which read well and are the same on every machine."""
    return float(f"{value:.3g}")
