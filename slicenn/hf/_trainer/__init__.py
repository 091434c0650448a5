"""Regions under transformers' `Trainer` and its subclasses, such as TRL's."""
