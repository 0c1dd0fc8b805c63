"""A checkpoint as a folder that stock transformers loads."""
