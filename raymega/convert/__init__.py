"""Weights that were trained elsewhere, under raymega's names. Nothing here imports torch until a rank loads."""
