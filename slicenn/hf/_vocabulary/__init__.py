"""The calls that add, split, find and remove a transformers model's tokens."""
