"""Raw text to shards. Nothing here imports Ray or torch."""
