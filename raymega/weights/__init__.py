"""Weights in other tools' formats, in and out. Nothing here imports torch until it needs a tensor."""
