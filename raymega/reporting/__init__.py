"""Looking into corpora, checkpoints and runs, from any process. Nothing here imports torch or Ray."""
