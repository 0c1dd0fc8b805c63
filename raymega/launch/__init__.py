"""Starting a run and keeping it going, on Ray or under torchrun. There is a folder for each process."""
