"""Typed settings, from YAML, dotted overrides or Python. Nothing here imports torch."""
