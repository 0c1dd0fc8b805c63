"""Objectives: what a sample is, and how it is scored."""
