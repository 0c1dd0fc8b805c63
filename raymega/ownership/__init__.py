"""One driver at a time owns a folder, and every write to it is fenced against the others."""
