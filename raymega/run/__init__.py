"""The driver's side of a run: its folder, its lock and its record. Nothing here imports torch or Ray."""
