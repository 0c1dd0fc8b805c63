"""Elastic, Megatron-style training on Ray."""

__version__ = "0.1.0"
