"""`raymega train` and `raymega sweep`."""

from raymega.cli.arguments import ConfigFile, Overrides
from raymega.cli.importing import config_from_flags


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes it.

    Megatron's flags may stand in place of CONFIG.yaml, with --task gpt, bert or t5 where they do not tell the task.
    """
    from raymega.config.check import check
    from raymega.config.load import load_config

    rest = overrides or []
    loaded = config_from_flags([config, *rest]) if config.startswith("--") else load_config(config, rest)
    check(loaded)  # before the slow imports

    import raymega

    raymega.train(loaded)


def sweep(config: ConfigFile, overrides: Overrides = None) -> None:
    """Try the values in the config's `sweep` section, and write best.yaml. The same command again resumes."""
    import raymega

    loaded = raymega.load_config(config, overrides or ())
    raymega.sweep(loaded)
