"""The parts of a step that differ by device. `engine/kernels.py` chooses among them."""
