"""`python -m raymega`, which is also what `torchrun -m raymega` runs."""

from raymega.cli.main import main

main()
