"""`model.init_from`: published models and other tools' checkpoints, under raymega's names."""
