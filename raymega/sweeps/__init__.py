"""Sweeps: which trials to run, when to stop one, and what came of them. Ray Tune runs them."""
