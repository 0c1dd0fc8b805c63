"""`raymega export`: a checkpoint as a folder that stock transformers loads."""
