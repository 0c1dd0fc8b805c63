"""Snapshots: checkpoints whose files lie in the workers' memory. Nothing here imports torch or Ray.

A rank copies its part of the state into memory that its worker owns (`engine/snapshotter.py`). The worker's
`holder.Holder` checksums that copy and sends it to a partner on another node, by `wire`. After a fault the driver finds
the newest snapshot that is whole (`launch/driver/catalog.py`), and the new ranks read it with `reader.SnapshotReader`.
"""
