"""Masked language modelling, with an optional sentence-pair objective."""
