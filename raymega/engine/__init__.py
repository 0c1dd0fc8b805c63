"""The training step and loop of one rank. Nothing here knows about Ray."""
