"""Tokenizers: loading them, training them, and keeping one beside a shard."""

from raymega.data.tokenizer.base import Role, Tokenizer
from raymega.data.tokenizer.load import load_tokenizer
from raymega.data.tokenizer.record import record_tokenizer, recorded_tokenizer
from raymega.data.tokenizer.train import TokenizerKind, train_tokenizer

__all__ = [
    "Role",
    "Tokenizer",
    "TokenizerKind",
    "load_tokenizer",
    "record_tokenizer",
    "recorded_tokenizer",
    "train_tokenizer",
]
