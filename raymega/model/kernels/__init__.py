"""The parts of a step that differ by device. `job/kernels.py` chooses among them."""
