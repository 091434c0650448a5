"""Saved folders: a file of regions, with all else that rebuilds a model from its base."""
