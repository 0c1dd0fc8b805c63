"""The worker process: a Ray Train actor that forks one rank at a time, feeds it, and relays its messages."""
