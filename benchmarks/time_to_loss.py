"""Time to a validation loss: `preset: fast` beside Megatron's recipe, on one CPU thread.

    python -m benchmarks.time_to_loss compare gpt CORPUS --width 64 --steps 600 --seeds 3
    python -m benchmarks.time_to_loss rates gpt CORPUS --width 128 --steps 100
    python -m benchmarks.time_to_loss ablate gpt CORPUS --width 64 --steps 100

CORPUS is a prefix from `raymega prepare --shuffle`, with `--sentences` for BERT. Losses are kept in --trials, so the
searches can be shared among processes with --untimed, and then timed by one more call on an idle machine.
Delete that file after a change to the corpus or to raymega's arithmetic.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.trials import Trials, step_seconds
from raymega import load_config

HEAD_SIZE = 32
USUAL_INIT_STD = 0.02
FIRST_RATES = {"gpt": 0.512, "bert": 0.256, "t5": 0.256, "ul2": 0.256}  # over the width, to begin a sweep of AdamW


def common(args, seed=1):
    """The sizes, data and validation that all recipes share. None has dropout."""
    settings = {
        "task.kind": args.task,
        "model.num_layers": args.layers // 2 if args.task in ("t5", "ul2") else args.layers,
        "model.hidden_size": args.width,
        "model.num_heads": args.width // HEAD_SIZE,
        "model.dropout": 0.0,
        "model.attention_dropout": 0.0,
        "data.paths": str(args.corpus.resolve()),
        "data.seq_len": 64,
        "data.split": "92,8,0",
        "train.steps": args.steps,
        "train.global_batch": args.batch,
        "train.seed": seed,
        "cluster.device": "cpu",
        "run.eval_every": 0,
        "run.eval_samples": 512,
        "run.checkpoint_every": 0,
    }
    return settings | ({"task.sentence_task": "none"} if args.task == "bert" else {})


def megatron(args, init_std, rate, seed=1):
    """The task's default block, with AdamW, a warm-up and a cosine decay."""
    return common(args, seed) | {
        "model.init_std": init_std,
        "optim.lr": rate,
        "optim.min_lr": rate / 10,
        "optim.schedule": "cosine",
        "optim.warmup_fraction": 0.1,
        "optim.betas": [0.9, 0.95],
        "optim.weight_decay": 0.1,
    }


def preset(args, seed=1):
    return common(args, seed) | {"preset": "fast"}


def plain_adamw(args, init_std, rate, seed=1):
    """The preset's architecture, and all else as in `megatron`."""
    model = load_config({}, preset(args)).model
    block = {f"model.{key}": getattr(model, key) for key in ("style", "window", "rotary_base", "tied_head")}
    return megatron(args, init_std, rate, seed) | block


def preset_adamw(args, rate, seed=1):
    """All of the preset but Muon. `rate` is the matrices' factor, since the other parameters' rates are tuned."""
    return preset(args, seed) | {"optim.kind": "adamw", "optim.lr_factors.matrix": rate}


def tune(trials, name, settings, first, steps):
    losses = trials.sweep_rate(lambda rate: settings(rate) | {"train.steps": steps}, first)
    print(f"{name}, {steps} steps: " + ", ".join(f"{rate:g} gives {loss:.3f}" for rate, loss in losses.items()))
    return min(losses, key=losses.get)


def tune_megatron(args, trials):
    """Return the best deviation and rate. The default deviation suits a width near 900, so the preset's comes first."""
    init_std = load_config({}, preset(args)).model.init_std
    rate = tune(trials, "Megatron", partial(megatron, args, init_std), FIRST_RATES[args.task] / args.width, args.steps)
    usual = trials.loss(megatron(args, USUAL_INIT_STD, rate))
    print(f"With model.init_std={USUAL_INIT_STD} for {init_std}, that rate gives {usual:.3f}")
    if usual >= trials.loss(megatron(args, init_std, rate)):
        return init_std, rate
    return USUAL_INIT_STD, tune(trials, "Megatron", partial(megatron, args, USUAL_INIT_STD), rate, args.steps)


def compare(args, trials):
    """Each baseline's rate is swept at the first seed, near the length that it needs. The preset keeps its own."""
    seeds = range(1, args.seeds + 1)
    init_std, rate = tune_megatron(args, trials)
    targets = [trials.loss(megatron(args, init_std, rate, seed)) for seed in seeds]
    print("Target losses:", ", ".join(f"{target:.3f}" for target in targets))
    recipes = {"Megatron": megatron(args, init_std, rate)}
    steps = {"Megatron": [args.steps for _ in seeds]}

    def race(name, settings, first):
        recipes[name] = settings(1)
        steps[name] = [trials.steps_to(settings(seed), targets[seed - 1], first) for seed in seeds]
        print(f"{name} needs", ", ".join(f"{each:.0f}" for each in steps[name]), "steps")

    race("preset", partial(preset, args), args.steps // 4)
    needed = round(steps["preset"][0])
    factor = load_config({}, preset(args) | {"optim.kind": "adamw"}).optim.lr_factors.matrix
    baselines = [
        ("preset with AdamW", partial(preset_adamw, args), factor, needed),
        ("its architecture with Megatron's AdamW", partial(plain_adamw, args, init_std), rate, 2 * needed),
    ]
    for name, settings, first_rate, length in baselines:
        best = tune(trials, name, settings, first_rate, length)
        race(name, partial(settings, best), length)
    if not args.untimed:
        _print_seconds(steps, step_seconds(recipes))


def _print_seconds(steps, per_step):
    print("\n| Recipe | ms a step | Seconds, by seed | Over the preset's |\n|---|---|---|---|")
    seconds = {name: [each * per_step[name] for each in steps[name]] for name in steps}
    for name, own in seconds.items():
        times = ", ".join(f"{each:.1f}" for each in own)
        ratios = ", ".join(f"{each / fast:.2f}" for each, fast in zip(own, seconds["preset"], strict=True))
        print(f"| {name} | {1000 * per_step[name]:.0f} | {times} | {ratios} |")


def rates(args, trials):
    own = load_config({}, preset(args)).optim.lr
    best = tune(trials, "preset", lambda rate: preset(args) | {"optim.lr": rate}, own, args.steps)
    print(f"The best rate is {best / own:g} times the preset's.")


def ablate(args, trials):
    """Take out one ingredient at a time. Each is then worth its change of the loss, and of a step's time."""
    config = load_config({}, preset(args))
    factors = config.optim.lr_factors
    without = {
        "nothing": {},
        "the larger matrices": {"model.init_std": 0.02},
        "the flat rate": {"optim.schedule": "cosine"},
        "the short iteration": {"optim.muon.iterations": 5},
        "no warm-up": {"optim.warmup_fraction": 0.1},
    }
    if args.task == "bert":
        without["the narrow window"] = {"model.window": 65}
        without["more masks"] = {"task.mask_prob": 0.15}
        without["the tied head"] = {"model.tied_head": False}
    else:
        without["the untied head"] = {"model.tied_head": True}
        without["large, fast embeddings"] = {
            "model.embedding_init_std": config.model.init_std,
            "optim.lr_factors.embedding": factors.head,
        }
    if args.task == "gpt":
        without["zeros"] = {"model.zero_init": False}
        without["QK-norm"] = {"model.qk_norm": False}
    recipes = {name: preset(args) | change for name, change in without.items()}
    losses = {name: trials.loss(settings) for name, settings in recipes.items()}
    shorter = trials.loss(preset(args) | {"train.steps": round(args.steps / 2**0.5)})
    per_doubling = 2 * (shorter - losses["nothing"])
    per_step = dict.fromkeys(recipes, 1.0) if args.untimed else step_seconds(recipes)
    print(f"| Without | Loss | {'Steps' if args.untimed else 'Time'} to a loss, over the preset's |\n|---|---|---|")
    for name, loss in losses.items():
        cost = 2 ** ((loss - losses["nothing"]) / per_doubling) * per_step[name] / per_step["nothing"]
        print(f"| {name} | {loss:.3f} | {cost:.2f} |")


def main():
    commands = {"compare": compare, "rates": rates, "ablate": ablate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("task", choices=["gpt", "bert", "t5", "ul2"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=4, help="in all; an encoder and a decoder get half each")
    parser.add_argument("--batch", type=int, default=32, help="samples of 64 tokens")
    parser.add_argument("--steps", type=int, default=600, help="for compare, those of Megatron's run")
    parser.add_argument("--seeds", type=int, default=1, help="for compare")
    parser.add_argument("--trials", type=Path, default=Path("runs/time-to-loss.jsonl"))
    parser.add_argument("--untimed", action="store_true", help="only count steps")
    args = parser.parse_args()
    args.trials.parent.mkdir(parents=True, exist_ok=True)
    commands[args.command](args, Trials(args.trials))


if __name__ == "__main__":
    main()
