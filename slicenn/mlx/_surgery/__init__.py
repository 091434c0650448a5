"""Changing a model's regions, with its optimizers' state; and the drop-in layers."""
