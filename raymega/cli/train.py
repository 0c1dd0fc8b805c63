"""`raymega train`."""

from raymega.cli.arguments import ConfigFile, Overrides


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes it."""
    from raymega.config.check import check
    from raymega.config.load import load_config

    loaded = load_config(config, overrides or ())
    check(loaded)  # before the slow imports

    import raymega

    raymega.train(loaded)
