"""DeepSpeed's JSON file. Open it with `json_sheet`, call the `map_` functions that apply, and then `close`."""

from typing import Any

from raymega.importers.sheet import Sheet, count, list_of, number, switch, whole

_OPTIMIZERS = dict.fromkeys(("adam", "adamw", "fusedadam"), "adamw") | {"lamb": "lamb"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_LACKING = ("progressive_layer_drop", "curriculum_learning", "data_efficiency", "quantize_training", "amp")
_REASONS = (
    (r"(tensorboard|wandb|csv_monitor|comet|flops_profiler|comms_logger|timers)\..*", "raymega has its own logs"),
    (r"steps_per_print|wall_clock_breakdown|memory_breakdown|dump_state", "raymega has its own logs"),
    (r"zero_optimization\.offload_.*|zero_optimization\.cpu_offload", "raymega does not offload; it only saves memory"),
    (r"zero_\w+(\..*)?|activation_checkpointing\..*|aio\..*|compile\..*", "it tunes DeepSpeed's memory or speed"),
    (r"prescale_gradients|gradient_predivide_factor|communication_data_type|data_types\..*", "sums are in fp32"),
    (r"(fp16|bf16|bfloat16)\..*", "it has no effect in this precision"),
    (r"(optimizer|scheduler)\..*", "the optimizer and its schedule are set elsewhere"),
    (rf"({'|'.join(_LACKING)})\..*", "it tunes a feature that is off, or listed as unsupported"),
)


def _known(sheet: Sheet, name: str, kind: Any, default: Any = None) -> Any:
    """Read a value that may be `auto`, which leaves it to the training script."""
    if name in sheet and sheet.cells[name].value == "auto":
        sheet.skip(name, "auto leaves it to the script")
        return default
    return sheet.get(name, kind, default)


def map_batch(sheet: Sheet, replicas: int | None) -> None:
    """Any two of the batch, the micro-batch and the accumulation give the third."""
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    batch, micro, steps = (_known(sheet, name, count) for name in names)
    if batch is None and (micro is None or replicas is None):
        raise sheet.error(names[0], "is not set, and the micro-batch and the number of ranks do not give it; add it")
    if replicas is not None:
        micro = micro or max(1, batch // (replicas * (steps or 1)))
        batch = batch or micro * replicas * (steps or 1)
        if batch != micro * replicas * (steps or batch // (micro * replicas)):
            sheet.draft.findings.append(
                f"DeepSpeed refuses this batch: {batch} is not {micro} samples x {replicas} replicas x "
                f"{steps or 'a whole number of'} accumulation steps. raymega divides it unevenly."
            )
    sheet.give(names[0], {"train.global_batch": batch})
    if micro is not None:
        sheet.give(names[1], {"layout.micro_batch": micro})
    sheet.skip(names[2], "accumulation follows from the global batch")


def map_precision(sheet: Sheet) -> None:
    bf16 = sheet.first("bf16.enabled", "bfloat16.enabled")
    if _known(sheet, bf16, switch):
        if _known(sheet, "fp16.enabled", switch):
            sheet.draft.findings.append("DeepSpeed refuses fp16 and bf16 together. bf16 is used.")
        return sheet.give(bf16, {"train.precision": "bf16"})
    if not _known(sheet, "fp16.enabled", switch):
        return sheet.give("fp16.enabled", {"train.precision": "fp32"})
    sheet.give("fp16.enabled", {"train.precision": "fp16"})
    if scale := sheet.get("fp16.loss_scale", number, 0):
        return sheet.give("fp16.loss_scale", fixed_scale(scale))
    sheet.skip("fp16.loss_scale", "0 asks for a dynamic scale")
    sheet.take("fp16.initial_scale_power", "optim.loss_scale.initial", lambda n: 2.0 ** min(whole(n), 62), 2.0**16)
    sheet.take("fp16.loss_scale_window", "optim.loss_scale.window", count)
    sheet.take("fp16.hysteresis", "optim.loss_scale.hysteresis", count)
    if sheet.get("fp16.min_loss_scale", number, 0) > 0:
        sheet.take("fp16.min_loss_scale", "optim.loss_scale.minimum", number)


def fixed_scale(scale: float) -> dict[str, Any]:
    """Return a loss scale that can neither fall nor, in any real run, rise."""
    return {"optim.loss_scale.initial": scale, "optim.loss_scale.minimum": scale, "optim.loss_scale.window": 10**9}


def map_clipping(sheet: Sheet) -> None:
    sheet.give("gradient_clipping", {"optim.clip_grad": _known(sheet, "gradient_clipping", number, 0.0)})


def map_zero(sheet: Sheet) -> None:
    name = sheet.first("zero_optimization.stage", "zero_optimization")
    sheet.take(name, "layout.zero", lambda stage: whole(int(stage) if isinstance(stage, bool) else stage), 0)


def map_optimizer(sheet: Sheet) -> None:
    """For a script that leaves the optimizer to DeepSpeed."""
    if "optimizer.type" not in sheet:
        raise sheet.error("optimizer.type", "is not set, and the script names no optimizer either; add one")
    kind = sheet.choose("optimizer.type", "optim.kind", _OPTIMIZERS, "adam")
    sheet.take("optimizer.params.lr", "optim.lr", number, 1e-3)
    sheet.take("optimizer.params.betas", "optim.betas", list_of(2, number))
    sheet.take("optimizer.params.eps", "optim.eps", number, 1e-8)
    sheet.take("optimizer.params.weight_decay", "optim.weight_decay", number)
    sheet.only("optimizer.params.adam_w_mode", switch, True, "weight decay is always decoupled")
    if kind == "lamb":
        sheet.note("unsupported", "optimizer.params.max_coeff", "DeepSpeed's LAMB clamps its trust ratio")
        sheet.only("optimizer.params.bias_correction", switch, True, "LAMB always corrects its moments")
    else:
        sheet.take("optimizer.params.bias_correction", "optim.bias_correction", switch)


def map_schedule(sheet: Sheet) -> None:
    """For a script that leaves the schedule to DeepSpeed."""
    if "scheduler.type" not in sheet:
        return sheet.give("scheduler.type", {"optim.schedule": "constant", "optim.warmup_steps": 0})
    kind, at = sheet.choose("scheduler.type", "optim.schedule", _SCHEDULES, "warmuplr"), "scheduler.params."
    sheet.take(f"{at}warmup_num_steps", "optim.warmup_steps", whole, 1000)
    sheet.take(f"{at}total_num_steps", "optim.decay_steps", count)
    if kind == "warmupcosinelr":
        peak = sheet.draft.values["optim.lr"]
        sheet.take(f"{at}warmup_min_ratio", "optim.warmup_init_lr", lambda share: number(share) * peak)
        sheet.take(f"{at}cos_min_ratio", "optim.min_lr", lambda share: number(share) * peak, 1e-4 * peak)
    else:
        sheet.take(f"{at}warmup_max_lr", "optim.lr", number, 1e-3)
        start = sheet.get(f"{at}warmup_min_lr", number, 0.0)
        sheet.give(f"{at}warmup_min_lr", {"optim.warmup_init_lr": start, "optim.min_lr": start})
    if sheet.get(f"{at}warmup_type", str, "log") != "linear":
        sheet.note("unsupported", f"{at}warmup_type", "DeepSpeed's warm-up is logarithmic; raymega's is linear")


def close(sheet: Sheet) -> None:
    for feature in _LACKING:
        sheet.only(f"{feature}.enabled", switch, False, f"raymega has no {feature.replace('_', ' ')}")
    sheet.close(_REASONS)
