"""Extractive question answering on SQuAD v1.1 and v2.0 files."""
