"""The one description of the model. Nothing here imports torch.

`ModelSpec.of` turns the settings into a tree of specs. The modules are built from that tree, and the stage cuts, the
memory and FLOP estimates, the optimizer and the converters all read it.
"""
