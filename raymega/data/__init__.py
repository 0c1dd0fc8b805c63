"""Shards, tokenizers and the stateless choice of samples. Nothing here imports torch."""
