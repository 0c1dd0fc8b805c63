"""One transformer for every model family. `spec/` describes it, and the modules here are built from that."""
