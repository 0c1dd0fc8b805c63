"""One driver at a time owns a folder, and nothing in it changes without proof of that."""
