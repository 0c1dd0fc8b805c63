"""Converts other tools' launch files to configs. Nothing in a file is ever executed, and nothing here imports torch.

Each dialect has `matches(launch_file)` and `convert(launch_file)`. `detect.py` picks the dialect, which reads the file
into `Settings` and maps them into a `Conversion`. `output.py` writes the config, and `report.py` explains it.
"""
