"""Process groups, differentiable collectives and the placement of parameters."""
