"""Launching work: on Ray, or under torchrun."""
