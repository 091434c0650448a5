"""Changing a model's regions, with its optimizers' state; and the drop-in layers."""

from slicenn._pickles import old_names

__getattr__ = old_names("torch")  # pickles name this package, which was a module
