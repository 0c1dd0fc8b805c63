"""Starting a run and keeping it going, on Ray or under torchrun.

On Ray there are three kinds of process, and a folder for each:

    driver/   the user's own process, which keeps the run folder and handles faults
    worker/   a Ray Train actor for each GPU (or share of the CPUs), which outlives the ranks that it forks
    rank/     the process that trains

`protocol.py` lists the messages between them, and `ray/` adapts Ray's libraries. `train.py` is the way in. Under
torchrun (`torchrun.py`) there are only ranks, and rank 0 is also the driver.
"""
