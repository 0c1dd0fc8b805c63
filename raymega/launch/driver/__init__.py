"""The driver process: it finds room on the cluster, starts the workers, and answers every fault."""
