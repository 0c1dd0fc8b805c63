"""Adapters for Ray Train and Ray Data, and the Ray clusters that raymega starts itself."""
