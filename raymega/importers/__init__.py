"""Other tools' launch files to configs. Nothing in a file is ever executed, and nothing here imports torch."""
