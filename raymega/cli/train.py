"""`raymega train` and `raymega sweep`."""

from raymega.cli.arguments import ConfigFile, Overrides


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes it."""
    from raymega.config.check import check
    from raymega.config.load import load_config

    loaded = load_config(config, overrides or ())
    check(loaded)  # before the slow imports

    import raymega

    raymega.train(loaded)


def sweep(config: ConfigFile, overrides: Overrides = None) -> None:
    """Try the values in the config's `sweep` section, and write best.yaml. The same command again resumes."""
    import raymega

    loaded = raymega.load_config(config, overrides or ())
    raymega.sweep(loaded)
