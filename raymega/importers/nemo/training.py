"""NeMo's trainer, optimizer, schedule and experiment manager."""

import math
import re
from typing import Any

from raymega.importers.draft import Draft
from raymega.importers.sheet import Sheet, count, list_of, number, switch, unfilled, whole
from raymega.integers import divisors

_OPTIM, _SCHED = "model.optim.", "model.optim.sched."
_CHECKPOINTS = "exp_manager.checkpoint_callback_params."
_PRECISIONS = {
    f"{spelling}{suffix}": precision
    for spelling, precision in {"32": "fp32", "16": "fp16", "fp16": "fp16", "bf16": "bf16", "64": "fp64"}.items()
    for suffix in ("", "-mixed", "-true")
}
_ADAMS = ("fused_adam", "distributed_fused_adam", "mcore_distributed_optim", "megatron_fused_adam", "adamw", "adam")
_SCHEDULES = {
    "cosineannealing": "cosine",
    "warmupannealing": "linear",
    "inversesquarerootannealing": "inverse_sqrt",
    "warmuppolicy": "constant",
}


def map_training(sheet: Sheet) -> None:
    _map_layout(sheet)
    _map_batch(sheet)
    _map_length(sheet)
    _map_precision(sheet)
    _map_optimizer(sheet)
    _map_schedule(sheet)
    _map_evaluation(sheet)
    _map_checkpoints(sheet)
    _map_folder(sheet)


def _map_layout(sheet: Sheet) -> None:
    sheet.take("model.tensor_model_parallel_size", "layout.tensor", count, 1)
    sheet.take("model.pipeline_model_parallel_size", "layout.pipeline", count, 1)
    sheet.take("model.virtual_pipeline_model_parallel_size", "layout.interleave", count)
    sheet.take("model.sequence_parallel", "layout.sequence_parallel", switch)
    if sheet.get("model.fsdp", switch, False):
        sheet.give("model.fsdp", {"layout.zero": 2 if sheet.get("model.fsdp_sharding_strategy", str) == "grad" else 3})
    name = sheet.first("trainer.devices", "trainer.gpus")
    devices = sheet.get(name, _devices, 1)
    workers = devices * sheet.get("trainer.num_nodes", count, 1) if devices else "auto"
    sheet.give(name, {"cluster.workers": workers})
    if "trainer.num_nodes" in sheet:
        sheet.give("trainer.num_nodes", {"cluster.workers": workers})


def _devices(value: Any) -> int:
    """Return the devices on a node, or 0 for all that there are."""
    return len(value) if isinstance(value, list) else 0 if value in ("auto", -1, "-1") else count(value)


def _map_batch(sheet: Sheet) -> None:
    values, findings = sheet.draft.values, sheet.draft.findings
    micro = sheet.need("model.micro_batch_size", "layout.micro_batch", count)
    context = sheet.get("model.context_parallel_size", count, 1)
    workers, replica = values["cluster.workers"], values["layout.tensor"] * values["layout.pipeline"] * context
    replicas = 1 if workers == "auto" else max(1, workers // replica)
    accumulation = sheet.get("trainer.accumulate_grad_batches", count, 1)
    batch = sheet.take("model.global_batch_size", "train.global_batch", count, micro * replicas * accumulation)
    if accumulation > 1 and "model.global_batch_size" in sheet:
        findings.append(f"NeMo refuses accumulate_grad_batches={accumulation} beside a global batch, which is {batch}.")
    if batch % (micro * replicas):
        findings.append(
            f"NeMo refuses this batch: {batch} is not a multiple of {micro} samples x {replicas} replicas. "
            "raymega divides it unevenly."
        )
    if context > 1:
        findings.append(f"raymega has no context parallelism: each worker holds {context} times as much of a sample.")
    if sheet.take("model.rampup_batch_size", "train.rampup", list_of(3, count)):
        findings.append("While the batch ramps up, NeMo's schedule counts steps, and raymega's counts full batches.")


def review_comments(draft: Draft, text: str) -> None:
    """Point out a cluster that the comments describe and the values do not."""
    comments = " ".join(re.findall(r"#(.*)", text))
    sizes = [int(size) for size in re.findall(r"(?<!\d)([1-9]\d{0,5}) GPUs\b", comments, re.IGNORECASE)]
    values = draft.values
    if not sizes or values["cluster.workers"] in (*sizes, "auto"):
        return
    finding = f"The comments speak of {max(sizes)} GPUs, but the file starts {values['cluster.workers']}."
    micro_batches, rest = divmod(values["train.global_batch"], values["layout.micro_batch"])
    replicas = max(1, max(sizes) // (values["layout.tensor"] * values["layout.pipeline"]))
    if not rest and micro_batches % replicas and micro_batches < 2**24:
        finding += (
            f" NeMo could not run this batch on {max(sizes)}: its replicas must number one of "
            f"{divisors(micro_batches)}. raymega takes any number."
        )
    draft.findings.append(finding)


def _map_length(sheet: Sheet) -> None:
    if sheet.get("trainer.max_steps", whole, -1) >= 0:
        sheet.take("trainer.max_steps", "train.steps", whole)
        sheet.skip("trainer.max_epochs", "NeMo sizes one epoch to last trainer.max_steps")
    else:
        raise sheet.error("trainer.max_steps", "must give the length of the run; add --var trainer.max_steps=N")
    sheet.take("trainer.max_time", "run.stop_after_minutes", _minutes)
    sheet.take("model.seed", "train.seed", whole, 1234)
    sheet.take("trainer.log_every_n_steps", "run.log_every", count)


def _minutes(value: Any) -> float:
    if not re.fullmatch(r"\d{1,6}(:\d{1,6}){3}", str(value)):
        raise ValueError("DAYS:HOURS:MINUTES:SECONDS")
    days, hours, minutes, seconds = map(int, value.split(":"))
    return (days * 24 + hours) * 60 + minutes + seconds / 60


def _map_precision(sheet: Sheet) -> None:
    sheet.choose(sheet.first("trainer.precision", "model.precision"), "train.precision", _PRECISIONS, "32")
    if sheet.draft.values["train.precision"] == "fp16":
        sheet.take("model.native_amp_init_scale", "optim.loss_scale.initial", number, 2.0**32)
        sheet.take("model.native_amp_growth_interval", "optim.loss_scale.window", count, 1000)
        sheet.take("model.hysteresis", "optim.loss_scale.hysteresis", count, 2)


def _map_optimizer(sheet: Sheet) -> None:
    kinds = dict.fromkeys(_ADAMS, "adamw") | {"fused_lamb": "lamb", "lamb": "lamb"}
    name = sheet.choose(f"{_OPTIM}name", "optim.kind", kinds, "fused_adam")
    lamb = name.endswith("lamb")
    sheet.need(f"{_OPTIM}lr", "optim.lr", number)
    sheet.take(f"{_OPTIM}betas", "optim.betas", list_of(2, number), [0.9, 0.999])
    sheet.take(f"{_OPTIM}eps", "optim.eps", number, 1e-6 if lamb else 1e-8)
    decay = sheet.take(f"{_OPTIM}weight_decay", "optim.weight_decay", number, 0.01 if lamb or name == "adamw" else 0.0)
    if decay and not sheet.get(f"{_OPTIM}adam_w_mode", switch, name != "adam"):
        sheet.note(
            "unsupported", f"{_OPTIM}weight_decay", "this optimizer adds it to the gradient; here it is decoupled"
        )
    sheet.take("trainer.gradient_clip_val", "optim.clip_grad", number, 0.0)
    sheet.only("trainer.gradient_clip_algorithm", str, "norm", "gradients are clipped by their norm")


def _map_schedule(sheet: Sheet) -> None:
    values = sheet.draft.values
    if not any(name in sheet for name in sheet.pending(_SCHED)):
        return sheet.give(_SCHED.rstrip("."), {"optim.schedule": "constant", "optim.warmup_steps": 0})
    sheet.choose(f"{_SCHED}name", "optim.schedule", _SCHEDULES, "cosineannealing")
    total = sheet.take(f"{_SCHED}max_steps", "optim.decay_steps", count) or values["train.steps"]
    name, warmup = _phase(sheet, "warmup", total)
    tail_name, tail = _phase(sheet, "constant", total)
    if values["optim.schedule"] == "inverse_sqrt":
        # NeMo counts both the step and the warm-up from 1 here, and has no floor before the end.
        sheet.skip(f"{_SCHED}min_lr", "this schedule reaches it only after the last step")
        return sheet.give(name, {"optim.warmup_steps": warmup + 1, "optim.step_offset": 1})
    sheet.take(f"{_SCHED}min_lr", "optim.min_lr", number, 0.0)
    if values["optim.schedule"] == "cosine" and tail:
        sheet.give(name, {"optim.warmup_steps": warmup})
        _map_tail(sheet, tail_name, tail, total)
    else:
        start = {"optim.warmup_init_lr": values["optim.lr"] / (warmup + 1)} if warmup > 0 else {}
        sheet.give(name, {"optim.warmup_steps": warmup} | start)


def _phase(sheet: Sheet, phase: str, total: int) -> tuple[str, float]:
    """Return the setting that gives a phase of the schedule, and the phase's steps."""
    steps, ratio = f"{_SCHED}{phase}_steps", f"{_SCHED}{phase}_ratio"
    if steps in sheet and ratio in sheet:
        sheet.draft.findings.append(f"NeMo refuses {phase}_steps together with {phase}_ratio. The steps are used.")
    if steps not in sheet and ratio in sheet:
        return ratio, math.floor(sheet.get(ratio, number) * total)
    length = sheet.get(steps, number, 0.0)
    return steps, int(length) if length.is_integer() else length


def _map_tail(sheet: Sheet, name: str, tail: float, total: int) -> None:
    draft = sheet.draft
    warmup, floor = draft.values["optim.warmup_steps"], draft.values["optim.min_lr"]
    end = max(total - tail, warmup + 1)
    sheet.give(name, {"optim.decay_steps": end})
    draft.comments["optim.decay_steps"] = "the rate then stays at min_lr"
    if total - tail > warmup:
        draft.findings.append(
            f"{name} is not a plateau at the peak: the decay ends at step {end:,}, "
            f"and the last {tail:,} steps run at the minimum rate, {floor:g}."
        )
    else:
        draft.findings.append(
            f"{name} takes {tail:,} of {total:,} steps, which leaves none for the decay: "
            f"after the warm-up the rate drops straight to {floor:g}."
        )


def _map_evaluation(sheet: Sheet) -> None:
    values, interval, limit = sheet.draft.values, "trainer.val_check_interval", "trainer.limit_val_batches"
    every = sheet.get(interval, number, 1.0)
    if every <= 1 and not (interval in sheet and isinstance(sheet.cells[interval].value, int)):
        every = every * values["train.steps"] if every < 1 else 0  # a share of the one epoch
    sheet.give(interval, {"run.eval_every": int(every), "run.checkpoint_every": int(every)})
    if (batches := sheet.get(limit, number)) == 0:
        sheet.give(limit, {"run.eval_every": 0})
    elif batches is not None and (batches > 1 or isinstance(sheet.cells[limit].value, int)):
        sheet.give(limit, {"run.eval_samples": int(batches) * values["train.global_batch"]})
    else:
        sheet.skip(limit, "it is a share of the data; raymega scores a fixed number, run.eval_samples")


def _map_checkpoints(sheet: Sheet) -> None:
    if not sheet.get("exp_manager.create_checkpoint_callback", switch, True):
        return sheet.give("exp_manager.create_checkpoint_callback", {"run.checkpoint_every": 0})
    if sheet.get(f"{_CHECKPOINTS}every_n_train_steps", whole):
        sheet.take(f"{_CHECKPOINTS}every_n_train_steps", "run.checkpoint_every", count)
    best = sheet.get(top := f"{_CHECKPOINTS}save_top_k", whole, 3)
    monitor = sheet.get(f"{_CHECKPOINTS}monitor", str, "val_loss")
    if best < 0:
        sheet.give(top, {"run.keep_last": None})
    elif monitor == "val_loss":
        sheet.give(top, {"run.keep_best": best, "run.keep_last": 1})
        sheet.give(f"{_CHECKPOINTS}monitor", {"run.best_metric": "valid_loss"})
    else:
        sheet.give(top, {"run.keep_last": max(best, 1)})
        sheet.skip(f"{_CHECKPOINTS}monitor", "raymega has no such metric, and keeps the newest checkpoints")
    if not sheet.get("trainer.enable_checkpointing", switch, True):
        sheet.draft.findings.append("trainer.enable_checkpointing=false does not stop checkpoints: exp_manager saves.")


def _map_folder(sheet: Sheet) -> None:
    if not sheet.path("exp_manager.explicit_log_dir", "run.dir"):
        parts = {"exp_manager.exp_dir": "nemo_experiments", "exp_manager.name": "default"}
        folder = "/".join(
            str(sheet.cells[key].value).rstrip("/") if key in sheet else or_ for key, or_ in parts.items()
        )
        for name in [name for name in parts if name in sheet] or ["exp_manager.exp_dir"]:
            sheet.give(name, {"run.dir": unfilled(folder)})
    for name in ("model.resume_from_checkpoint", "exp_manager.resume_from_checkpoint", "model.restore_from_path"):
        if name in sheet:
            sheet.note("unsupported", name, "raymega cannot read NeMo's checkpoints, and would start afresh")
    if "restore_from_path" in sheet:
        sheet.draft.findings.append("NeMo's pre-training never reads restore_from_path: it starts from random weights.")
