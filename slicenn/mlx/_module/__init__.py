"""The split module: its class, forward pass and checkpoints; and the walk over a model."""
